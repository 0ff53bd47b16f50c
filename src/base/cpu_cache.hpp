#pragma once

#include <cstddef>
#include <span>

namespace vramp::detail {

/// Hints that `bytes` should move from this core's caches to the shared one, where a device reads
/// them sooner. CPUs without the instruction pass over it.
inline void demote_from_core([[maybe_unused]] std::span<const std::byte> bytes) noexcept {
#ifdef __x86_64__
  constexpr std::size_t kLineBytes = 64;
  for (std::size_t at = 0; at < bytes.size(); at += kLineBytes)
    asm volatile("cldemote %0" : : "m"(bytes[at]));
#endif
}

}  // namespace vramp::detail
