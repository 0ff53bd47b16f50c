#pragma once

#include <sched.h>

#include <chrono>

namespace vramp::detail {

/// For each turn of a loop that watches memory.
inline void relax_cpu() noexcept {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// Whether `ready()` came true within `patience`.
template <class Ready>
bool spin_for(std::chrono::nanoseconds patience, Ready ready) {
  if (ready()) return true;
  const auto start = std::chrono::steady_clock::now();
  for (std::chrono::nanoseconds spent{}; spent < patience;
       spent = std::chrono::steady_clock::now() - start) {
    // What it waits for may need this CPU.
    if (spent > std::chrono::microseconds(5)) sched_yield();
    for (int turn = 0; turn < 8; ++turn) {
      if (ready()) return true;
      relax_cpu();
    }
  }
  return false;
}

}  // namespace vramp::detail
