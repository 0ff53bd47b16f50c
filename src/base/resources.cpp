#include "base/resources.hpp"

#include <sched.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <algorithm>
#include <fstream>
#include <limits>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "base/sizes.hpp"

namespace vramp::detail {
namespace {

namespace fs = std::filesystem;

/// The folders of the process's cgroup and its ancestors, in v2 and in v1's `controller`. Those
/// that a container hides simply have no files.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& process,
                                     const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream memberships(root / "proc" / process / "cgroup");
  for (std::string id, controllers, group; std::getline(memberships, id, ':') &&
                                           std::getline(memberships, controllers, ':') &&
                                           std::getline(memberships, group);) {
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if ((',' + controllers + ',').find(',' + controller + ',') == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const auto& step : fs::path(group).relative_path()) folders.push_back(folder /= step);
  }
  return folders;
}

/// Nothing for a missing file, "max" and -1, which all mean no limit.
std::optional<std::uint64_t> read_limit(const fs::path& file, int position = 0) {
  std::ifstream in(file);
  std::int64_t value = -1;
  for (int i = 0; i <= position; ++i) in >> value;
  if (!in || value < 0) return std::nullopt;
  return value;
}

void cap_by_cgroup(HostMemory& memory, const fs::path& limit_file, const fs::path& usage_file,
                   const std::string& stat_prefix) {
  const auto limit = read_limit(limit_file);
  if (!limit) return;
  const auto stat = limit_file.parent_path() / "memory.stat";
  const auto cache = read_counter(stat, stat_prefix + "active_file") +
                     read_counter(stat, stat_prefix + "inactive_file");
  const auto usage = read_limit(usage_file).value_or(0);
  const auto held = usage - std::min(usage, cache);
  memory.total = std::min(memory.total, *limit);
  memory.available = std::min(memory.available, *limit - std::min(*limit, held));
}

}  // namespace

std::size_t usable_cpus(const fs::path& root) {
  cpu_set_t allowed;
  std::size_t cpus = sched_getaffinity(0, sizeof allowed, &allowed) == 0
                         ? static_cast<std::size_t>(CPU_COUNT(&allowed))
                         : std::thread::hardware_concurrency();
  const auto cap = [&](std::optional<std::uint64_t> quota, std::optional<std::uint64_t> period) {
    if (quota && period && *period > 0) cpus = std::min(cpus, round_up(*quota, *period) / *period);
  };
  for (const auto& folder : cgroup_folders(root, "self", "cpu")) {
    cap(read_limit(folder / "cpu.max"), read_limit(folder / "cpu.max", 1));
    cap(read_limit(folder / "cpu.cfs_quota_us"), read_limit(folder / "cpu.cfs_period_us"));
  }
  return std::max<std::size_t>(cpus, 1);
}

HostMemory host_memory(const fs::path& root, const std::string& process) {
  HostMemory memory{.available = read_counter(root / "proc/meminfo", "MemAvailable:") * kKiB,
                    .total = read_counter(root / "proc/meminfo", "MemTotal:") * kKiB};
  for (const auto& folder : cgroup_folders(root, process, "memory")) {
    cap_by_cgroup(memory, folder / "memory.max", folder / "memory.current", "");
    // Past this one the kernel stalls the process, for good if it has nothing to reclaim.
    cap_by_cgroup(memory, folder / "memory.high", folder / "memory.current", "");
    cap_by_cgroup(memory, folder / "memory.limit_in_bytes", folder / "memory.usage_in_bytes",
                  "total_");
  }
  return memory;
}

std::uint64_t read_counter(const fs::path& file, std::string_view key) {
  std::ifstream in(file);
  std::uint64_t value = 0;
  for (std::string word; in >> word; in.ignore(std::numeric_limits<std::streamsize>::max(), '\n')) {
    if (word == key && in >> value) break;
  }
  return value;
}

std::uint64_t own_pid_namespace() noexcept {
  struct stat status{};
  return stat("/proc/self/ns/pid", &status) == 0 ? status.st_ino : 0;
}

std::optional<std::uint64_t> process_limit(int resource) noexcept {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY) return std::nullopt;
  return limit.rlim_cur;
}

std::uint64_t descriptor_allowance() {
  constexpr std::uint64_t kReserve = 128;
  std::error_code failure;
  const auto open = static_cast<std::uint64_t>(
      std::distance(std::filesystem::directory_iterator("/proc/self/fd", failure), {}));
  const std::uint64_t limit = failure ? 0 : process_limit(RLIMIT_NOFILE).value_or(UINT64_MAX);
  return limit - std::min(limit, open + kReserve);
}

void raise_process_limit(int resource) noexcept {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0) return;
  limit.rlim_cur = limit.rlim_max;
  setrlimit(resource, &limit);
}

}  // namespace vramp::detail
