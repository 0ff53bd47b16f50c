#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "base/sizes.hpp"

// The process's table of which bytes of which files went where on a device. An entry is only a
// hint: the memory or the file may have changed since, and a snapshot compares them before it
// relies on one. Thread-safe.

namespace vramp::detail {

/// Less than this is cheaper to copy than to keep track of.
inline constexpr std::size_t kSmallestOrigin = kMiB;

struct Origin {
  std::span<std::byte> device;
  std::string path;  ///< Absolute.
  std::uint64_t offset = 0;
};

/// It replaces what was noted for those addresses.
void note_origin(Origin origin);
void forget_origins(std::span<std::byte> device);

/// They are in order, and cut to fit in `device`.
std::vector<Origin> origins_within(std::span<std::byte> device);

}  // namespace vramp::detail
