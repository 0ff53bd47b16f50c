#pragma once

#include <cstdint>
#include <string>
#include <tuple>
#include <vector>

#include "base/descriptor.hpp"
#include "vramp/dtype.hpp"

namespace vramp::detail {

inline constexpr std::size_t kTensorAlignment = 256;

/// Where a tensor is in its bundle's region.
struct Placement {
  std::string name;
  DType dtype = DType::u8;
  std::vector<std::int64_t> shape;
  std::uint64_t bytes = 0;
  std::uint64_t offset = 0;

  static auto fields(auto& self) {
    return std::tie(self.name, self.dtype, self.shape, self.bytes, self.offset);
  }
};

using Manifest = std::vector<Placement>;

/// A sealed memory file. It travels beside the pieces, so a manifest of any size fits in a message
/// and the keeper never reads one.
Descriptor write_manifest(const Manifest& manifest);

/// Throws Error (keeper_failure) unless every tensor is consistent and inside `region_bytes`.
Manifest read_manifest(const Descriptor& file, std::size_t region_bytes, const std::string& bundle);

}  // namespace vramp::detail
