#pragma once

#include <sys/types.h>

#include <bit>
#include <chrono>
#include <cstdint>
#include <iosfwd>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <type_traits>

namespace vramp {

namespace detail {
class ProcessHandle;
}

/// CUprocessState. A value that a newer driver adds is kept as it is, so convert to and from
/// std::uint32_t with static_cast.
enum class ProcessState : std::uint32_t {
  running = 0,
  locked = 1,         ///< Its CUDA calls wait.
  checkpointed = 2,   ///< Locked, with its GPU memory on the host and the GPU released.
  failed = 3,         ///< For good.
  checkpointing = 4,  ///< On its way from locked to checkpointed.
  restoring = 5,      ///< On its way back.

  /// vramp's own, which only process_state() gives: its regions are off the GPU and its CUDA calls
  /// wait, but it has its context. To the driver it is running.
  parked = 1U << 16U,
};

/// "running", ..., or "unknown(7)".
std::string to_string(ProcessState state);
std::ostream& operator<<(std::ostream& out, ProcessState state);

/// Throws Error (invalid_argument) for a value that is none of the driver's six.
ProcessState checked_process_state(std::uint32_t value);

/// `Native` is CUprocessState, which this header cannot name.
template <class Native>
  requires std::is_enum_v<Native>
constexpr Native to_native(ProcessState state) noexcept {
  return std::bit_cast<Native>(state);
}

template <class Native>
  requires std::is_enum_v<Native>
constexpr ProcessState to_process_state(const Native& state) noexcept {
  return std::bit_cast<ProcessState>(state);
}

/// UUIDs, as Device::uuid() gives them.
struct GpuMove {
  std::string from;
  std::string to;
};

/// The driver's four steps, on one CUDA process of the same user. They check nothing first;
/// suspend() and resume() do. A cheap handle, which never comes to mean another process.
/// Thread-safe.
///
/// Each call throws Error: not_found once the process is gone, no_device without a driver of 570 or
/// later, and refused for a process that has not started CUDA or is in the wrong state.
class Process {
 public:
  /// Throws Error (not_found), and EPERM for another user's.
  explicit Process(pid_t pid);

  [[nodiscard]] pid_t pid() const noexcept;
  [[nodiscard]] ProcessState state() const;

  /// The thread that has to be running for restore() to work.
  [[nodiscard]] pid_t restore_thread_id() const;

  /// Running to locked, once its queued work is done. Throws Error (timed_out), and leaves it
  /// running.
  void lock(std::optional<std::chrono::milliseconds> timeout = {}) const;

  /// Locked to checkpointed. A process that maps another's memory can never be restored.
  void checkpoint() const;

  /// Checkpointed to locked. If the GPU lacks the room, the process is lost.
  /// `moves`, if any, name every GPU, and need driver 580.
  void restore(std::span<const GpuMove> moves = {}) const;

  /// Locked to running.
  void unlock() const;

  [[nodiscard]] const detail::ProcessHandle& handle() const noexcept { return *handle_; }

 private:
  std::shared_ptr<const detail::ProcessHandle> handle_;
};

}  // namespace vramp
