#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "base/fields.hpp"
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
    return std::tuple(field(1, self.name), field(2, self.dtype), field(3, self.shape),
                      field(4, self.bytes), field(5, self.offset));
  }
};

using Manifest = std::vector<Placement>;

/// A sealed memory file. It travels beside the pieces, so a manifest of any size fits in a message
/// and the keeper never reads one.
Descriptor write_manifest(const Manifest& manifest);

/// Throws Error (keeper_failure) unless every tensor is consistent and inside `region_bytes`.
Manifest read_manifest(const Descriptor& file, std::size_t region_bytes, const std::string& bundle);

}  // namespace vramp::detail
