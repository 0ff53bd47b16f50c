#pragma once

#include <optional>
#include <span>

#include "protocol/protocol.hpp"
#include "vramp/resident.hpp"
#include "vramp/save.hpp"

// Bundles that are copied from tensors in memory. No file can give them back, so they are never
// parked.

namespace vramp::detail {

/// Gives `name` to a copy of the tensors, which are in host memory or on `device`. It does not wait
/// for the caller's streams.
BundleInfo keep(const std::string& name, std::span<const TensorView> tensors, Device& device,
                const Deadline& deadline);

/// What a library has made of a model's files, such as stacked experts.
struct Derivation {
  std::filesystem::path source;
  std::string form;     ///< Equal for the same way of making it, from any version of the files.
  std::string content;  ///< Equal for the same form of the same, unchanged files.
};

std::optional<Bundle> attach_if_derived(const Derivation& derivation, Device& device,
                                        const Deadline& deadline);

/// As keep(), unless another process has done so first. The name comes from the source, and
/// replaces only an earlier version of the same form.
Bundle keep_derived(const Derivation& derivation, std::span<const TensorView> tensors,
                    Device& device, const Deadline& deadline);

}  // namespace vramp::detail
