#pragma once

#include <optional>

#include "protocol/client.hpp"
#include "vramp/resident.hpp"

// A model by its path, for callers that have no name for it.

namespace vramp::detail {

/// Exactly the files at `path`, attached, if they are awake on `device` under any name.
std::optional<Bundle> attach_if_resident(const std::filesystem::path& path, const Reading& reading,
                                         Device& device, const Deadline& deadline);

struct AttachedModel {
  Bundle bundle;
  std::string loaded_as;  ///< The name, if this call has read the files; else empty.
};

/// The same, loading them if need be. They never get a name that a model from elsewhere has.
AttachedModel load_and_attach(const std::filesystem::path& path, const Reading& reading,
                              Device& device, const Deadline& deadline);

/// A name stays remembered until it is dropped. See protocol/remembered.hpp.
enum class Remember { if_it_was, yes };

/// As vramp::load().
LoadResult load_as(const std::filesystem::path& path, const Reading& reading, std::string_view name,
                   Device& device, const LoadOptions& options, Remember remember);

/// For a bundle that this process has let go of. If its content is no longer resident, it is
/// loaded. Throws Error (file_changed) if the files no longer have it.
Attachment attach_again(const BundleRecord& earlier, Device& device);

}  // namespace vramp::detail
