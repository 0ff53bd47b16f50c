#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

struct SuspendBenchOptions {
  std::uint64_t bytes = 0;  ///< 0 chooses.
  std::string python = "python3";
  int runs = 3;
  Deadline deadline{};
};

/// Seconds.
struct Cycle {
  double suspend = 0;
  double resume = 0;
};

struct ForwardPass {
  int batch = 0;
  int tokens = 0;
  double plain_seconds = 0;
  double preloaded_seconds = 0;
};

struct SuspendBenchReport {
  std::uint64_t weight_bytes = 0;
  std::uint64_t copied_bytes = 0;  ///< By a resume.
  double link_rate = 0;

  Cycle driver_first;
  Cycle driver_again;
  Cycle first;

  // Medians.
  Cycle again;
  Cycle keeping_copy;
  Cycle keeping_context;

  std::vector<ForwardPass> forward_passes;
  double launch_seconds = 0;
  double added_launch_seconds = 0;
};

/// Throws if the process's memory, or what its graph computes, differs after any resume.
SuspendBenchReport run_suspend_bench(Device& gpu, const SuspendBenchOptions& options);

}  // namespace vramp::detail
