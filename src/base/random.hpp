#pragma once

#include <cstdint>
#include <random>

namespace vramp::detail {

inline std::uint64_t unpredictable_number() {
  std::random_device source;
  return std::uniform_int_distribution<std::uint64_t>()(source);
}

}  // namespace vramp::detail
