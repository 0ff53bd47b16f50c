#pragma once

#include <cstddef>

namespace vramp::detail {

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;

constexpr std::size_t round_down(std::size_t value, std::size_t step) {
  return value - (value % step);
}

/// The caller makes sure that the result fits.
constexpr std::size_t round_up(std::size_t value, std::size_t step) {
  return round_down(value + step - 1, step);
}

}  // namespace vramp::detail
