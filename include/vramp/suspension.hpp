#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/process.hpp"

// A pid stands for the process and its CUDA descendants, even if it has no context itself. They go
// as one. Repeating a call is harmless, and finishes one that was killed midway; calls on one
// process, from any of the user's, take turns. All throw as Process does.

namespace vramp {

struct SuspendOptions {
  /// For the work that the processes have queued.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);

  /// Checked between the driver's steps, which cannot be interrupted.
  Deadline deadline{};
};

struct ResumeOptions {
  /// For room on the GPU.
  std::chrono::milliseconds wait{0};
  Deadline deadline{};
};

struct SuspensionReport {
  std::vector<pid_t> pids;
  bool changed = false;     ///< False if all were in that state already.
  std::uint64_t bytes = 0;  ///< Of GPU memory that moved, as far as the driver tells.
};

/// Moves all of their GPU memory to the host, by the driver. If it throws, those that were running
/// still are, unless the message says otherwise. Throws OutOfMemory for too little host memory, and
/// Error (refused) for memory that vramp shares. Memory imported by other means cannot be seen, and
/// the process would be lost.
SuspensionReport suspend(pid_t pid, const SuspendOptions& options = {});

/// Throws OutOfMemory, and leaves them suspended, unless the GPU has room for all.
SuspensionReport resume(pid_t pid, const ResumeOptions& options = {});

/// Of the one that is furthest from running.
ProcessState process_state(pid_t pid);

}  // namespace vramp
