#pragma once

#include <sys/types.h>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace vramp::detail {

/// The driver opens its devices anew at a restore, and a restore that fails is final.
inline constexpr std::size_t kRestoreDescriptors = 64;

/// One of the user's processes, and what /proc says about it. A later process with the same pid is
/// not taken for it. Thread-safe.
class ProcessHandle {
 public:
  /// Throws Error (not_found, invalid_argument), and EPERM for another user's.
  explicit ProcessHandle(pid_t pid);

  [[nodiscard]] pid_t pid() const noexcept { return pid_; }

  /// With the pid, it names the process for as long as the machine is up.
  [[nodiscard]] std::uint64_t start_time() const noexcept { return start_time_; }

  [[nodiscard]] bool alive() const;
  [[nodiscard]] bool stopped() const;

  /// Whether all of its user ids are this process's effective one. Only for root can they differ.
  [[nodiscard]] bool is_own_users() const;

  /// Throws Error (not_found).
  void require_alive() const;

  /// Throws Error (EMFILE) unless it could open that many more files.
  void require_spare_descriptors(std::size_t count) const;

  /// Resident or swapped, and not a file's.
  [[nodiscard]] std::uint64_t private_bytes() const;

  /// As /proc names them.
  [[nodiscard]] std::vector<std::string> open_files() const;

  /// Parents before their children.
  [[nodiscard]] std::vector<pid_t> descendants() const;

 private:
  pid_t pid_;
  std::uint64_t start_time_ = 0;
};

/// Of all users.
std::vector<pid_t> all_process_ids();

/// /proc/PID/`name`, or that of another of its threads if the first has exited.
std::filesystem::path live_entry(pid_t pid, const char* name);

/// Whether it has mapped a file whose path contains `part`. False also where that cannot be seen.
bool has_mapped(pid_t pid, std::string_view part);

/// A CUDA context maps that device. Starting the driver, as NVML does too, only opens it.
inline bool has_cuda_context(pid_t pid) { return has_mapped(pid, "/dev/nvidia-uvm"); }

/// Its arguments, with spaces between them.
std::string command_line_of(pid_t pid);

/// Nothing if there is no such process.
std::optional<std::uint64_t> start_time_of(pid_t pid);

}  // namespace vramp::detail
