#pragma once

#include <sys/types.h>

#include <chrono>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>

// The driver's calls on other processes. They make no context. Each throws Error: no_device without
// a driver that has them, timed_out, refused for what the driver will not do, else device_failure.

namespace vramp::detail {

inline constexpr int kCheckpointVersion = 12080;  ///< Of CUDA, which is driver 570.

/// Nothing for a process that has not started CUDA.
std::optional<std::uint32_t> driver_process_state(pid_t pid);
pid_t driver_restore_thread(pid_t pid);

void driver_lock(pid_t pid, std::optional<std::chrono::milliseconds> timeout);
void driver_checkpoint(pid_t pid);

/// Each move is from one UUID to another.
void driver_restore(pid_t pid, std::span<const std::pair<std::string, std::string>> moves);
void driver_unlock(pid_t pid);

}  // namespace vramp::detail
