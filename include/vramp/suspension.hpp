#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/process.hpp"

// A pid stands for the process and its CUDA descendants, even if it has no context itself. They go
// as one. Repeating a call is harmless, and finishes one that was killed midway; calls on one
// process, from any of the user's, take turns. All throw as Process does.
//
// A process under `vramp run` takes the fast path, and any other the driver's. A program may also
// give its own pid, and the memory that it has from vramp then takes the fast path. Unless it is
// under `vramp run`, none of its threads may call CUDA until it has been resumed.

namespace vramp {

struct SuspendOptions {
  /// For the work that the processes have queued, and the graphs that they are capturing.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);

  // These three are refused for a process on the driver's path.

  std::filesystem::path to{};  ///< A folder in which to park regions, instead of host memory.
  bool keep_context = false;   ///< The driver's checkpoint is left out; the state is parked.
  bool keep_copy = false;  ///< The copy outlasts the resume, so the next call copies only changes.

  /// It does not interrupt the driver's steps.
  Deadline deadline{};
};

struct ResumeOptions {
  /// For room on the GPU.
  std::chrono::milliseconds wait{0};
  Deadline deadline{};
};

struct SuspensionReport {
  std::vector<pid_t> pids;
  ProcessState state = ProcessState::running;
  bool changed = false;            ///< False if all were in that state already.
  std::uint64_t bytes = 0;         ///< Of GPU memory that was given up, or taken again.
  std::uint64_t copied_bytes = 0;  ///< Of those, what vramp had to copy.
  std::uint64_t driver_bytes = 0;  ///< Of those, what the driver moved, contexts included.
  std::vector<std::string> notes;  ///< For the user: what took the slow path.
};

/// Moves their GPU memory to the host. If it throws, those that were running still are, unless the
/// message says otherwise. Throws OutOfMemory for too little host memory, and Error (refused) for
/// what would not survive. On the driver's path, memory that was imported without vramp cannot be
/// seen, and the process would be lost.
SuspensionReport suspend(pid_t pid, const SuspendOptions& options = {});

/// Throws OutOfMemory unless the GPU has room for all, and Error (invalid_file) for a damaged
/// parked file. They then stay suspended, and it can be tried again.
SuspensionReport resume(pid_t pid, const ResumeOptions& options = {});

/// Of the one that is furthest from running.
ProcessState process_state(pid_t pid, const Deadline& deadline = {});

/// The process that `vramp run --name` started. Throws Error (not_found).
pid_t find_process(std::string_view name);

}  // namespace vramp
