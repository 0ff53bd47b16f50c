#pragma once

#include <optional>

#include "vramp/resident.hpp"

// A model by its path, for callers that have no name for it.

namespace vramp::detail {

/// Exactly the files at `path`, attached, if they are awake on `device` under any name.
std::optional<Bundle> attach_if_resident(const std::filesystem::path& path, Device& device,
                                         const Deadline& deadline);

/// The same, loading them if need be. They never get a name that a model from elsewhere has.
Bundle load_and_attach(const std::filesystem::path& path, Device& device, const Deadline& deadline);

}  // namespace vramp::detail
