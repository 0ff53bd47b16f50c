#include "saving/criu.hpp"

#include <fcntl.h>
#include <linux/capability.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <fstream>
#include <functional>
#include <sstream>

#include "base/child.hpp"
#include "base/resources.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

constexpr int kTimeNamespace = 0x80;  // CLONE_NEWTIME, which the wheels' headers are too old for.
constexpr std::int64_t kNanosecondsInASecond = 1'000'000'000;
constexpr std::string_view kGetCriu =
    "Install CRIU 4 or later: Debian 13 and Fedora have it as `criu`, and scripts/build-criu.sh in "
    "vramp's repository builds it.";

struct Outcome {
  int status = 0;
  std::string output;
};

/// `prepare` runs in the child, so it may only make system calls. It returns false after a failure.
Outcome run_criu(
    std::vector<std::string> arguments,
    const std::function<bool()>& prepare = [] { return true; }) {
  arguments.insert(arguments.begin(), "criu");
  const std::vector<char*> pointers = argument_pointers(arguments);
  Descriptor output(memfd_create("criu's output", MFD_CLOEXEC));
  const int fd = output.get();
  output.keep_across_fork();
  const pid_t child = output ? fork() : -1;
  if (child < 0) throw system_error(errno, "start", "criu");
  if (child == 0) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
    dup2(fd, STDOUT_FILENO);
    dup2(fd, STDERR_FILENO);
    unsetenv("CRIU_CONFIG_FILE");
    if (prepare()) execvp(pointers[0], pointers.data());
    perror("Error (vramp): cannot start it");
    _exit(127);
  }
  Outcome outcome;
  retry_on_signal([&] { return waitpid(child, &outcome.status, 0); });
  lseek(fd, 0, SEEK_SET);
  outcome.output = read_to_end(fd, "criu");
  return outcome;
}

/// Its first errors are the cause, and the later ones their consequences.
void require_success(const Outcome& outcome, std::string_view failure,
                     std::string_view advice = {}) {
  if (outcome.status == 0) return;
  std::string complaints;
  std::istringstream lines(outcome.output);
  int count = 0;
  for (std::string line; count < 3 && std::getline(lines, line);) {
    const std::size_t error = line.find("Error (");
    // It goes on without a higher limit on open files.
    if (error == std::string::npos || line.find("RLIMIT_NOFILE for self") != std::string::npos)
      continue;
    complaints +=
        text("{}{}", count++ == 0 ? ": " : "; ", line.substr(line.find("): ", error) + 3));
  }
  if (complaints.ends_with('.')) complaints.pop_back();
  throw Error(Errc::refused, "criu", text("{}{}", failure, complaints), advice);
}

bool may_administer() {
  __user_cap_header_struct header{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> sets{};
  return geteuid() == 0 && syscall(SYS_capget, &header, sets.data()) == 0 &&
         (sets[0].effective & (1U << CAP_SYS_ADMIN)) != 0;
}

/// What the process's time namespace adds to the machine's monotonic clock.
std::int64_t monotonic_offset_of(const std::string& process) {
  std::string clock;
  std::int64_t seconds = 0;
  std::int64_t nanoseconds = 0;
  std::ifstream(text("/proc/{}/timens_offsets", process)) >> clock >> seconds >> nanoseconds;
  return (seconds * kNanosecondsInASecond) + nanoseconds;
}

std::int64_t machines_monotonic_clock() {
  return std::chrono::nanoseconds(Deadline::Clock::now().time_since_epoch()).count() -
         monotonic_offset_of("self");
}

bool enter_time_namespace(const char* path) {
  const int fd = open(path, O_RDONLY | O_CLOEXEC);
  return fd >= 0 && setns(fd, kTimeNamespace) == 0;
}

/// Only the monotonic clock is moved. The start times of processes, by which vramp tells them
/// apart, then read the same inside and outside.
std::function<bool()> with_monotonic_clock_at(std::int64_t nanoseconds) {
  const std::chrono::nanoseconds offset(nanoseconds - machines_monotonic_clock());
  const auto seconds = std::chrono::floor<std::chrono::seconds>(offset);
  return [line = text("monotonic {} {}\n", seconds.count(), (offset - seconds).count())] {
    if (unshare(kTimeNamespace) != 0) return false;
    const int fd = open("/proc/self/timens_offsets", O_WRONLY | O_CLOEXEC);
    return write(fd, line.data(), line.size()) > 0 &&
           enter_time_namespace("/proc/self/ns/time_for_children");
  };
}

/// An image has no plugins for CRIU to find. The one for CUDA would restore without a check for
/// room.
std::vector<std::string> arguments_for(const char* action, const std::string& folder) {
  return {action,
          "--images-dir=" + folder,
          "--libdir=" + folder,
          "--no-default-config",
          "--tcp-established",
          "--network-lock=skip",
          "--ext-unix-sk",
          "--manage-cgroups=ignore",
          "--file-locks",
          "--file-validation=filesize",
          "--skip-file-rwx-check"};
}

}  // namespace

std::string require_criu() {
  const Outcome outcome = run_criu({"--version"});
  std::string label;
  std::string version;
  std::istringstream(outcome.output) >> label >> version;
  if (outcome.status != 0) throw Error(Errc::not_found, "criu", "`criu` is not on PATH", kGetCriu);
  if (std::strtol(version.c_str(), nullptr, 10) < 4)
    throw Error(Errc::refused, "criu", text("CRIU {} is too old", version), kGetCriu);
  if (may_administer()) return version;
  throw Error(Errc::refused, "criu", "CRIU needs root, with the capability CAP_SYS_ADMIN",
              "Start, save and restore the program as root. A container needs --privileged.");
}

void require_kernel_for_criu() {
  require_success(
      run_criu({"check", "--no-default-config"},
               with_monotonic_clock_at(machines_monotonic_clock())),
      "the kernel lacks what CRIU needs",
      "It takes Linux 5.6 or later, with CONFIG_CHECKPOINT_RESTORE and CONFIG_TIME_NS.");
}

std::int64_t monotonic_clock_of(pid_t pid) {
  return machines_monotonic_clock() + monotonic_offset_of(std::to_string(pid));
}

void criu_dump(pid_t root, const std::filesystem::path& folder,
               const std::vector<std::string>& externals) {
  std::vector<std::string> arguments = arguments_for("dump", folder);
  arguments.insert(arguments.end(), {text("--tree={}", root), "--leave-stopped", "--skip-in-flight",
                                     "--ghost-limit=4095M"});
  for (const std::string& external : externals) arguments.push_back("--external=" + external);
  // From outside the tree's time namespace, CRIU would save that too, with both of its clocks.
  const std::string clocks = text("/proc/{}/ns/time", root);
  require_success(run_criu(arguments, [&] { return enter_time_namespace(clocks.c_str()); }),
                  "CRIU has failed");
}

void criu_restore(const std::filesystem::path& folder,
                  const std::map<std::string, int>& replacements, std::int64_t monotonic_ns) {
  std::vector<std::string> arguments = arguments_for("restore", folder);
  // Nothing can be made in /proc, so it leaves no statistics in the image.
  arguments.insert(arguments.end(),
                   {"--restore-sibling", "--restore-detached", "--work-dir=/proc"});
  for (const auto& [id, fd] : replacements)
    arguments.push_back(text("--inherit-fd=fd[{}]:{}", fd, id));
  const auto set_clock = with_monotonic_clock_at(monotonic_ns);
  const auto prepare = [&] {
    for (const auto& [id, fd] : replacements) fcntl(fd, F_SETFD, 0);
    return set_clock();
  };
  require_success(run_criu(arguments, prepare), "CRIU has failed");
}

}  // namespace vramp::detail
