#pragma once

#include "suspend/agent_protocol.hpp"
#include "suspend/process_handle.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

/// Throws Error (refused) unless there is no obstacle, or one that a suspension which keeps the
/// context survives.
void refuse_obstacle(pid_t pid, const ReportedObstacle& obstacle, bool keeps_context);

/// Likewise if the process's open files show that a device or another host reaches its GPU memory.
void refuse_ties_to_peers(const ProcessHandle& process);

/// Likewise for NCCL and shares, since only an agent can let go of their memory.
void refuse_ranks_and_sharers(const ProcessHandle& process);

/// Likewise for memory that vramp shares.
void refuse_shared_regions(const ProcessHandle& process);

/// Throws Error (refused) if the worker has made some of its memory.
void refuse_handed_memory(const ProcessHandle& process);

}  // namespace vramp::detail
