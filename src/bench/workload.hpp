#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bench/contender.hpp"

namespace vramp::detail {

/// Calls on numbered blocks. `steps` can be repeated, each time from where they ended.
struct Workload {
  struct Call {
    std::uint32_t block = 0;
    std::uint32_t bytes = 0;  ///< 0 frees it.
  };

  std::vector<Call> setup;
  std::vector<Call> steps;
  std::size_t blocks = 0;
};

struct Churn {
  std::size_t live = 1000;
  std::size_t in_use = 1000;  ///< How many of those the steps choose from.
  std::size_t largest = 0;    ///< Sizes are log-uniform, from 256 bytes to this.
  unsigned seed = 1;
};

/// Each step frees a block at random and allocates another. The setup does that to all of them
/// once, so that the free memory is scattered as in a program that has run for a while.
Workload random_workload(const Churn& churn);

/// One step of training GPT-2 medium, as bench/record_trace.py recorded it, with every size divided
/// by `divisor`. Unscaled, it has up to 15.5 GiB live.
Workload training_step(std::size_t divisor);

/// A workload under way. Destruction frees its blocks.
class Replay {
 public:
  /// Runs the setup, and the steps once.
  Replay(const Workload& workload, Contender& contender);
  Replay(const Replay&) = delete;
  Replay& operator=(const Replay&) = delete;
  ~Replay();

  void run_steps() { run(workload_.steps); }

  /// The median, over rounds that take 0.3 s in all, for one allocation and one free.
  double seconds_per_pair();

  /// Throws Error if live blocks overlap or are not aligned.
  void verify() const;

 private:
  struct Live {
    void* address = nullptr;
    std::size_t bytes = 0;
  };

  void run(std::span<const Workload::Call> calls);

  const Workload& workload_;
  Contender& contender_;
  std::vector<Live> live_;
};

}  // namespace vramp::detail
