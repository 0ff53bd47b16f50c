#include "saving/process_ids.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <fstream>
#include <utility>

#include "base/descriptor.hpp"
#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "device/waiting.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kLastId = "/proc/sys/kernel/ns_last_pid";
constexpr const char* kIdLimit = "/proc/sys/kernel/pid_max";

pid_t read_id(const char* path) {
  pid_t id = 0;
  std::ifstream(path) >> id;
  return id;
}

void go_on_after(pid_t id) {
  write_all(Descriptor::open(kLastId, O_WRONLY).get(), bytes_of(std::to_string(id)), kLastId);
}

bool is_in_use(pid_t id) { return start_time_of(id).has_value(); }

/// A process whose parent has ended is no descendant, but stays in the session.
void require_whole_session(const std::vector<pid_t>& tree) {
  for (const pid_t pid : all_process_ids()) {
    if (getsid(pid) != tree.front() || std::ranges::count(tree, pid) > 0) continue;
    const std::string command = command_line_of(pid);
    if (has_exited(pid)) continue;
    throw Error(Errc::refused, std::to_string(pid),
                text("its process {}, {}, has lost its parent, and would be left out of the image",
                     pid, quote(command)),
                "End that process, or keep its parent running.");
  }
}

}  // namespace

bool has_exited(pid_t pid) {
  return failure_of([pid] { ProcessHandle(pid).require_alive(); }) != nullptr;
}

void skip_to_high_ids() {
  const pid_t half = read_id(kIdLimit) / 2;
  const pid_t last = read_id(kLastId);
  // The last sixteenth is left for the tree's own threads, which would otherwise get low ids again.
  if (last >= half && last < (2 * half) - (half / 8)) return;
  go_on_after(half + static_cast<pid_t>(unpredictable_number() % static_cast<unsigned>(half / 2)));
}

void set_ids_aside(std::span<const pid_t> ids) {
  const pid_t highest = std::ranges::max(ids);
  if (highest >= read_id(kIdLimit)) {
    throw Error(Errc::refused, std::to_string(highest),
                text("it needs the process id {}, and this machine's end below that", highest),
                text("Raise the limit: `sysctl kernel.pid_max={}`.", highest + 10'000));
  }
  if (read_id(kLastId) < highest) go_on_after(highest);
  const auto taken = std::ranges::find_if(ids, is_in_use);
  if (taken == ids.end()) return;
  throw Error(
      Errc::refused, std::to_string(*taken),
      text("it needs the process id {}, which {} has", *taken, quote(command_line_of(*taken))),
      "If that is the saved program, it is running already.");
}

std::vector<pid_t> thread_ids_of(std::span<const pid_t> pids) {
  std::vector<pid_t> ids;
  for (const pid_t pid : pids) {
    for (const auto& task : std::filesystem::directory_iterator(text("/proc/{}/task", pid)))
      ids.push_back(std::stoi(task.path().filename()));
  }
  return ids;
}

// A parent that waits in vfork() cannot stop before its child has run on, so parents go first.
StoppedTree::StoppedTree(const ProcessHandle& root, const Deadline& deadline) {
  const auto stop = [&](pid_t pid) {
    pids_.push_back(pid);
    kill(pid, SIGSTOP);
    const auto runs = [pid] {
      bool is_running = false;
      failure_of([&] { is_running = !ProcessHandle(pid).stopped(); });
      return is_running;
    };
    poll_until([&] { return !runs(); }, text("process {} to stop", pid), deadline);
  };
  try {
    stop(root.pid());
    for (std::size_t known = 0; std::exchange(known, pids_.size()) < pids_.size();) {
      for (const pid_t pid : root.descendants()) {
        if (std::ranges::find(pids_, pid) == pids_.end()) stop(pid);
      }
    }
    root.require_alive();
    std::erase_if(pids_, [](pid_t pid) { return !is_in_use(pid); });
    require_whole_session(pids_);
  } catch (...) {
    send_to_all(SIGCONT);
    throw;
  }
}

StoppedTree::~StoppedTree() { send_to_all(SIGCONT); }

void StoppedTree::send_to_all(int signal) const noexcept {
  for (const pid_t pid : pids_) kill(pid, signal);
}

void StoppedTree::end() {
  send_to_all(SIGKILL);
  const std::vector<pid_t> ended = std::exchange(pids_, {});
  failure_of([&] {
    poll_until([&] { return std::ranges::none_of(ended, is_in_use); }, "the program's end",
               Deadline::after(std::chrono::seconds(10)));
  });
}

}  // namespace vramp::detail
