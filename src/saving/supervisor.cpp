#include "saving/supervisor.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "base/failure.hpp"
#include "base/record.hpp"
#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "device/waiting.hpp"
#include "saving/criu.hpp"
#include "saving/process_ids.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kSupervisionLabel = "vramp-supervision";

/// A terminal sends the first three to a whole job.
constexpr std::array kSignalsForAll{SIGHUP, SIGINT, SIGQUIT};
constexpr std::array kSignalsForRoot{SIGTERM, SIGUSR1, SIGUSR2};

int saved_signal() { return SIGRTMIN; }

sigset_t awaited_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  for (const auto& some : {kSignalsForAll, kSignalsForRoot}) {
    for (const int signal : some) sigaddset(&signals, signal);
  }
  return signals;
}

std::optional<Supervision> shown_by(pid_t pid) {
  std::error_code unseen;
  for (const auto& link : std::filesystem::directory_iterator(text("/proc/{}/fd", pid), unseen)) {
    const auto file = std::filesystem::read_symlink(link, unseen);
    if (memory_file_label(file.native()) == kSupervisionLabel) {
      return decode_record<Supervision>(
          read_to_end(Descriptor::open(link, O_RDONLY).get(), kSupervisionLabel));
    }
  }
  return std::nullopt;
}

std::vector<std::string> words_in(const char* path) {
  std::vector<std::string> words;
  std::ifstream file(path);
  for (std::string word; std::getline(file, word, '\0');) words.push_back(word);
  return words;
}

/// CRIU cannot save an io_uring. Programs take this answer for an older kernel's, and do without.
void forbid_io_uring() {
  std::array<sock_filter, 4> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_io_uring_setup, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog filter{rules.size(), rules.data()};
  if (syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_SPEC_ALLOW, &filter) != 0)
    throw system_error(errno, "turn off", "io_uring");
}

/// Reaps the children that have ended, and returns whether all of the tree is gone. A child in this
/// process's own session is no part of the tree: it was inherited, as `tee` is from a redirection.
bool reap_tree() {
  const bool is_gone = std::ranges::all_of(ProcessHandle(getpid()).descendants(),
                                           [](pid_t pid) { return getsid(pid) == getsid(0); });
  while (waitpid(-1, nullptr, WNOHANG) > 0) {
  }
  return is_gone;
}

}  // namespace

Supervision Supervision::of(pid_t pid) {
  const ProcessHandle process(pid);
  const auto parent = static_cast<pid_t>(read_counter(text("/proc/{}/status", pid), "PPid:"));
  if (auto own = shown_by(pid)) return std::move(*own);
  if (auto parents = shown_by(parent); parents && parents->root == pid) return std::move(*parents);
  throw Error(Errc::refused, std::to_string(pid), "it was not started with `vramp run --savable`");
}

void Supervision::announce_saved() const { kill(supervisor, saved_signal()); }

Supervisor::Supervisor() {
  sigset_t blocked = awaited_signals();
  sigaddset(&blocked, saved_signal());
  sigprocmask(SIG_BLOCK, &blocked, &earlier_signals_);
  std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, children leave no status.
  for (std::size_t stream = 0; stream < tree_ends_.size(); ++stream) {
    std::array<int, 2> ends{};
    if (pipe2(ends.data(), O_CLOEXEC) != 0) throw system_error(errno, "make", "a pipe");
    tree_ends_.at(stream) = Descriptor(ends.at(stream == STDIN_FILENO ? 0 : 1));
    own_ends_.at(stream) = Descriptor(ends.at(stream == STDIN_FILENO ? 1 : 0));
    tree_ends_.at(stream).keep_across_fork();
  }
}

void Supervisor::unblock_signals() const noexcept {
  sigprocmask(SIG_SETMASK, &earlier_signals_, nullptr);
}

bool Supervisor::has_signal_to_end() {
  sigset_t pending;
  sigpending(&pending);
  return std::ranges::any_of(kSignalsToEnd,
                             [&](int signal) { return sigismember(&pending, signal) == 1; });
}

void Supervisor::relay(int from, int to) {
  for (std::vector<std::byte> buffer(64 * kKiB);;) {
    const bool had_ended = has_ended_;
    if (pollfd ready{from, POLLIN, 0}; poll(&ready, 1, had_ended ? 0 : 200) == 0) {
      if (had_ended) return;
      continue;
    }
    const ssize_t count = read(from, buffer.data(), buffer.size());
    // A job in the background may not read its terminal, until it is brought to the front.
    if (count < 0 && (errno == EIO || errno == EAGAIN)) {
      std::this_thread::sleep_for(std::chrono::milliseconds(200));
    } else if (count <= 0 || failure_of([&] {
                 write_all(to, std::span(buffer).first(static_cast<std::size_t>(count)), "a pipe");
               })) {
      return;
    }
  }
}

void Supervisor::adopt(pid_t root, Invocation invocation) {
  root_ = root;
  Supervision shown{getpid(), root, std::move(invocation)};
  for (const Descriptor& end : own_ends_)
    shown.standard_pipes.push_back(stamp_of(end, "a pipe").inode);
  const std::string record = encode_record(shown);
  marker_ = create_memory_file(kSupervisionLabel, record.size());
  write_at(marker_.get(), bytes_of(record), 0, kSupervisionLabel);
  tree_ends_ = {};
  start_thread("vramp-input", [this] {
    relay(STDIN_FILENO, own_ends_[0].get());
    own_ends_[0] = {};
  }).detach();
  for (const int stream : {STDOUT_FILENO, STDERR_FILENO}) {
    output_threads_.push_back(start_thread("vramp-output", [this, stream] {
      Descriptor& end = own_ends_.at(static_cast<std::size_t>(stream));
      relay(end.get(), stream);
      end = {};
    }));
  }
}

int Supervisor::await_root() const {
  const sigset_t signals = awaited_signals();
  for (int status = 0;;) {
    const pid_t changed = waitpid(root_, &status, WNOHANG | WUNTRACED | WCONTINUED);
    if (changed == 0) {
      const int signal = sigwaitinfo(&signals, nullptr);
      if (std::ranges::count(kSignalsForAll, signal) > 0) kill(-root_, signal);
      if (std::ranges::count(kSignalsForRoot, signal) > 0) kill(root_, signal);
    } else if (changed > 0 && (WIFSTOPPED(status) || WIFCONTINUED(status))) {
      // A save stops the tree before it ends it. A restore needs those ids, and the first process
      // of a container may never reap. At other times this would adopt the shared worker too.
      prctl(PR_SET_CHILD_SUBREAPER, WIFSTOPPED(status) ? 1 : 0);
    } else {
      return status;
    }
  }
}

void Supervisor::wait_and_exit() {
  const int status = await_root();
  // After a crash, no child is left to hold the GPU.
  if (WIFSIGNALED(status) && std::ranges::count(kSignalsToEnd, WTERMSIG(status)) == 0)
    kill(-root_, SIGKILL);
  has_ended_ = true;
  for (std::thread& thread : output_threads_) thread.join();
  sigset_t pending;
  sigpending(&pending);
  if (sigismember(&pending, saved_signal()) != 1)
    _exit(WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status));
  failure_of([] {
    poll_until(reap_tree, "the program's end", Deadline::after(std::chrono::seconds(10)));
  });
  _exit(0);
}

void run_savable(const LaunchOptions& options) {
  require_criu();
  Invocation invocation{words_in("/proc/self/cmdline"), words_in("/proc/self/environ"),
                        std::filesystem::current_path()};
  invocation.parking_folder = options.rotation.folder;
  invocation.options_end = invocation.arguments.size() - options.command.size();
  if (invocation.arguments.at(invocation.options_end - 1) == "--") --invocation.options_end;
  Supervisor supervisor;
  skip_to_high_ids();
  const pid_t root = fork();
  if (root < 0) throw system_error(errno, "run", options.command.at(0));
  if (root > 0) {
    supervisor.adopt(root, std::move(invocation));
    supervisor.wait_and_exit();
  }
  setsid();
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  for (const int stream : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO})
    dup2(supervisor.tree_end(static_cast<std::size_t>(stream)), stream);
  supervisor.unblock_signals();
  forbid_io_uring();
  become_program(options);
}

}  // namespace vramp::detail
