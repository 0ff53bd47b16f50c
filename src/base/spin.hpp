#pragma once

#include <chrono>

#include "base/resources.hpp"

namespace vramp::detail {

/// For each turn of a loop that watches memory.
inline void relax_cpu() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Whether `ready()` came true within `patience`. On a single CPU it asks only once, since nobody
/// else could run meanwhile.
template <class Ready>
bool spin_for(std::chrono::nanoseconds patience, Ready ready) {
  if (ready()) return true;
  static const bool has_company = usable_cpus() > 1;
  const auto end = std::chrono::steady_clock::now() + patience;
  while (has_company && std::chrono::steady_clock::now() < end) {
    for (int turn = 0; turn < 8; ++turn) {
      if (ready()) return true;
      relax_cpu();
    }
  }
  return false;
}

/// For a mutex that is held only briefly, and for which going to sleep would cost more.
template <class Lock>
void lock_eagerly(Lock& lock) {
  if (!spin_for(std::chrono::microseconds(20), [&] { return lock.try_lock(); })) lock.lock();
}

}  // namespace vramp::detail
