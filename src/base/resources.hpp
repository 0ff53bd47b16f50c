#pragma once

#include <sys/resource.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

// What this process may really use. `root` is where /proc and /sys are found.

namespace vramp::detail {

/// The affinity mask, capped by the cgroup quotas (v1 or v2) of the process and its ancestors.
std::size_t usable_cpus(const std::filesystem::path& root = "/");

struct HostMemory {
  std::uint64_t available = 0;  ///< Cache that the kernel can reclaim counts.
  std::uint64_t total = 0;
};

/// The machine's memory, capped by cgroup limits likewise. `process` is a name in /proc.
HostMemory host_memory(const std::filesystem::path& root = "/",
                       const std::string& process = "self");

/// The number after `key` in a file of "key number" lines; 0 if there is none.
std::uint64_t read_counter(const std::filesystem::path& file, std::string_view key);

/// Equal for processes that know each other by the same pids; 0 without /proc.
std::uint64_t own_pid_namespace() noexcept;

/// The soft limit on a resource such as RLIMIT_AS; nothing if there is none.
std::optional<std::uint64_t> process_limit(int resource) noexcept;

/// How many more descriptors vramp may keep open in this process; 0 if that cannot be found out.
/// It leaves a reserve, since the driver needs some for a restore, and the program needs its own.
std::uint64_t descriptor_allowance();

/// Raises the soft limit on a resource to the hard one. For vramp's own programs only.
void raise_process_limit(int resource) noexcept;

}  // namespace vramp::detail
