#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace vramp::detail {

/// Every block starts on a multiple of this, and is one long.
inline constexpr std::size_t kBlockAlignment = 256;

/// More than any device has, and far from overflowing.
inline constexpr std::size_t kLargestBlock = std::size_t{1} << 47U;

using Address = std::uintptr_t;

struct Extent {
  Address address = 0;
  std::size_t bytes = 0;

  [[nodiscard]] Address end() const noexcept { return address + bytes; }
  [[nodiscard]] std::span<std::byte> span() const noexcept {
    return {reinterpret_cast<std::byte*>(address), bytes};
  }

  friend auto operator<=>(const Extent&, const Extent&) = default;
};

}  // namespace vramp::detail
