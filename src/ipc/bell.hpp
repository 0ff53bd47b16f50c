#pragma once

#include <sched.h>

#include <atomic>
#include <cstdint>
#include <string_view>

#include "base/spin.hpp"
#include "vramp/sharing.hpp"

namespace vramp::detail {

/// Apart by this much, two words do not share a cache line or its prefetched neighbour.
inline constexpr std::size_t kApart = 128;

struct Waiting {
  WaitMode how = WaitMode::sleep;
  std::string_view subject;
  bool for_a_stream = false;  ///< A stream rings no bell, so the sleeps are short.
};

/// Lets processes sleep until something in shared memory changes. It is ready as zeros, and a kill
/// at any instant costs the others at most a short sleep.
class alignas(kApart) Bell {
 public:
  /// After the change.
  void ring() noexcept {
#ifndef __SANITIZE_THREAD__  // It has no fences.
    std::atomic_thread_fence(std::memory_order_seq_cst);
#endif
    if ((word_.load() & kWanted) != 0) wake_all();
  }

  template <class Ready>
  void await(Ready ready, const Waiting& waiting, const Deadline& deadline) {
    if (waiting.how == WaitMode::spin) {
      for (unsigned turn = 1; !ready(); ++turn) {
        relax_cpu();
        if (turn % 16384 != 0) continue;
        deadline.check(waiting.subject);
        sched_yield();  // The peer may be waiting for this CPU.
      }
      return;
    }
    if (spin_for(std::chrono::microseconds(20), ready)) return;
    for (const auto start = Deadline::Clock::now();;) {
      const std::uint32_t word = word_.fetch_or(kWanted) | kWanted;
      if (ready()) return;
      deadline.check(waiting.subject);
      sleep(word, waiting, deadline, start);
    }
  }

 private:
  static constexpr std::uint32_t kWanted = 1;  // The rest counts the rings that were.

  void wake_all() noexcept;
  void sleep(std::uint32_t word, const Waiting& waiting, const Deadline& deadline,
             Deadline::Clock::time_point start);

  std::atomic<std::uint32_t> word_;
};

}  // namespace vramp::detail
