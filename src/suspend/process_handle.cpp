#include "suspend/process_handle.hpp"

#include <sys/resource.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <fstream>
#include <map>
#include <sstream>

#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

namespace fs = std::filesystem;

fs::path proc_entry(pid_t pid, const char* name) {
  return fs::path("/proc") / std::to_string(pid) / name;
}

struct KernelStatus {
  char state = 0;
  pid_t parent = 0;
  int threads = 0;  // With the first, even if that has exited.
  std::uint64_t start_time = 0;
};

std::optional<KernelStatus> kernel_status(pid_t pid) {
  std::string all;
  std::getline(std::ifstream(proc_entry(pid, "stat")), all, '\0');
  // The name before the fields may itself have spaces, brackets and newlines.
  std::istringstream fields(all.substr(all.rfind(')') + 1));
  KernelStatus status;
  fields >> status.state >> status.parent;
  std::string skipped;
  for (int field = 5; field < 20; ++field) fields >> skipped;
  if (fields >> status.threads >> skipped >> status.start_time) return status;
  return std::nullopt;
}

/// Once the first thread has exited, the process's own entries are empty.
pid_t live_thread_of(pid_t pid) {
  if (kernel_status(pid).value_or(KernelStatus{}).state != 'Z') return pid;
  std::error_code gone;
  for (fs::directory_iterator task(proc_entry(pid, "task"), gone);
       !gone && task != fs::directory_iterator(); task.increment(gone)) {
    if (const pid_t thread = std::stoi(task->path().filename()); thread != pid) return thread;
  }
  return pid;
}

Error no_such_process(pid_t pid) {
  return {Errc::not_found, std::to_string(pid),
          text("there is no process {}; it may have exited", pid)};
}

/// /proc may be mounted so that it hides other users' processes.
Error unseen_process(pid_t pid) {
  if (kill(pid, 0) == 0 || errno != EPERM) return no_such_process(pid);
  return {std::make_error_code(std::errc::operation_not_permitted), std::to_string(pid),
          text("process {} belongs to another user", pid), "Run the command as that user."};
}

}  // namespace

std::vector<pid_t> all_process_ids() {
  std::vector<pid_t> pids;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    const auto pid = static_cast<pid_t>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (pid > 0) pids.push_back(pid);
  }
  return pids;
}

fs::path live_entry(pid_t pid, const char* name) { return proc_entry(live_thread_of(pid), name); }

bool has_mapped(pid_t pid, std::string_view part) {
  std::ifstream maps(live_entry(pid, "maps"));
  for (std::string line; std::getline(maps, line);) {
    if (line.find(part) != std::string::npos) return true;
  }
  return false;
}

std::string command_line_of(pid_t pid) {
  std::string line;
  std::ifstream arguments(live_entry(pid, "cmdline"));
  for (std::string word; std::getline(arguments, word, '\0');)
    line += (line.empty() ? "" : " ") + word;
  return line;
}

std::optional<std::uint64_t> start_time_of(pid_t pid) {
  const auto status = kernel_status(pid);
  return status ? std::optional(status->start_time) : std::nullopt;
}

ProcessHandle::ProcessHandle(pid_t pid) : pid_(pid) {
  if (pid <= 0)
    throw Error(Errc::invalid_argument, std::to_string(pid), text("{} is not a process id", pid));
  // /proc also has an entry for the id of each thread.
  if (read_counter(proc_entry(pid, "status"), "Tgid:") != static_cast<std::uint64_t>(pid))
    throw unseen_process(pid);
  start_time_ = start_time_of(pid).value_or(0);
  const std::uint64_t owner = read_counter(proc_entry(pid, "status"), "Uid:");
  require_alive();
  if (geteuid() == 0 || owner == geteuid()) return;
  throw Error(std::make_error_code(std::errc::operation_not_permitted), std::to_string(pid),
              text("process {} belongs to user {}, and this is user {}", pid, owner, geteuid()),
              "Run the command as that user.");
}

bool ProcessHandle::alive() const {
  const auto status = kernel_status(pid_);
  // Reading fails also when this process is out of descriptors.
  if (!status) return kill(pid_, 0) == 0;
  if (status->start_time != start_time_ || status->state == 'X') return false;
  return status->state != 'Z' || status->threads > 1;
}

bool ProcessHandle::stopped() const {
  const char state = kernel_status(live_thread_of(pid_)).value_or(KernelStatus{}).state;
  return state == 'T' || state == 't';
}

void ProcessHandle::require_alive() const {
  if (!alive()) throw no_such_process(pid_);
}

void ProcessHandle::require_spare_descriptors(std::size_t count) const {
  rlimit limit{};
  if (prlimit(pid_, RLIMIT_NOFILE, nullptr, &limit) != 0) return;
  const std::size_t needed = open_files().size() + count;
  if (needed <= limit.rlim_cur) return;
  throw Error(std::make_error_code(std::errc::too_many_files_open), std::to_string(pid_),
              text("process {} has too few file descriptors left for the driver", pid_),
              text("Nothing is lost. Raise its limit: `prlimit --pid {} --nofile={}:`.", pid_,
                   needed + 1024));
}

bool ProcessHandle::is_own_users() const {
  const std::string wanted = text("Uid:\t{0}\t{0}\t{0}\t{0}", geteuid());
  std::ifstream status(live_entry(pid_, "status"));
  for (std::string line; std::getline(status, line);) {
    if (line == wanted) return true;
  }
  return false;
}

std::uint64_t ProcessHandle::private_bytes() const {
  std::uint64_t kibibytes = 0;
  for (const char* counter : {"RssAnon:", "RssShmem:", "VmSwap:"})
    kibibytes += read_counter(live_entry(pid_, "status"), counter);
  return kibibytes * kKiB;
}

std::vector<std::string> ProcessHandle::open_files() const {
  std::vector<std::string> files;
  std::error_code failure;
  for (fs::directory_iterator entry(live_entry(pid_, "fd"), failure);
       !failure && entry != fs::directory_iterator(); entry.increment(failure)) {
    std::error_code closed;
    files.push_back(fs::read_symlink(*entry, closed));
  }
  if (!failure) return files;
  require_alive();
  throw system_error(failure.value(), "see the open files in", proc_entry(pid_, "fd"));
}

std::vector<pid_t> ProcessHandle::descendants() const {
  std::multimap<pid_t, pid_t> children;
  for (const pid_t pid : all_process_ids()) {
    if (const auto status = kernel_status(pid)) children.emplace(status->parent, pid);
  }
  std::vector<pid_t> found{pid_};
  for (std::size_t next = 0; next < found.size(); ++next) {
    while (const auto child = children.extract(found[next])) found.push_back(child.mapped());
  }
  found.erase(found.begin());
  return found;
}

}  // namespace vramp::detail
