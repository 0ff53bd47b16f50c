#include "base/detached.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <vector>

#include "base/child.hpp"
#include "base/system_error.hpp"
#include "base/thread.hpp"

// It is clone() by its other name. ThreadSanitizer takes every call of clone() for a fork.
extern "C" int plain_clone(int (*run)(void*), void* stack, int flags, void* argument,
                           ...) asm("__clone");

namespace vramp::detail {
namespace {

std::filesystem::path find_library() noexcept {
  Dl_info library{};
  if (dladdr(reinterpret_cast<void*>(&find_library), &library) == 0) return {};
  std::error_code gone;
  return std::filesystem::canonical(library.dli_fname, gone);
}

// Found as the library loads, since the path may be relative to the working directory of that time.
// Never freed: a handover may need it while the process exits.
// NOLINTNEXTLINE(bugprone-throwing-static-initialization): only if memory is gone at start-up.
const auto* const library_path = new std::filesystem::path(find_library());

std::vector<char*> environment_without_preload() {
  std::vector<char*> kept;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    if (!std::string_view(*entry).starts_with("LD_PRELOAD=")) kept.push_back(*entry);
  }
  kept.push_back(nullptr);
  return kept;
}

struct Spawn {
  const posix_spawn_file_actions_t* files;
  const posix_spawnattr_t* attributes;
  char* const* arguments;
  char* const* environment;
  int error_number = 0;
};

int spawn_and_wait(void* argument) {
  Spawn& spawn = *static_cast<Spawn*>(argument);
  pid_t pid = 0;
  spawn.error_number = posix_spawn(&pid, spawn.arguments[0], spawn.files, spawn.attributes,
                                   spawn.arguments, spawn.environment);
  if (spawn.error_number == 0) waitpid(pid, nullptr, 0);
  return 0;
}

/// The end of a child that has called exec always sends SIGCHLD, and the program's wait() could
/// take it for its own. So a go-between, which shares this thread's memory and sends no signal, is
/// that child's parent. Returns an errno.
int spawn_unseen(Spawn spawn) {
  std::vector<std::max_align_t> stack(16384);
  const SignalsBlocked blocked;
  const pid_t go_between =
      plain_clone(spawn_and_wait, stack.data() + stack.size(), CLONE_VM | CLONE_VFORK, &spawn);
  if (go_between < 0) return errno;
  waitpid(go_between, nullptr, __WALL);
  return spawn.error_number;
}

/// In a session of its own, with default signals, and with `complaints` as its only tie to us. The
/// program forks the process that stays, and exits at once.
void spawn_detached(const std::vector<std::string>& command, const std::string& role,
                    const Descriptor& complaints) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, complaints.get(), STDERR_FILENO);
  posix_spawn_file_actions_addopen(&files, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, STDOUT_FILENO, "/dev/null", O_WRONLY, 0);

  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  sigset_t signals;
  sigemptyset(&signals);
  posix_spawnattr_setsigmask(&attributes, &signals);
  sigfillset(&signals);
  posix_spawnattr_setsigdefault(&attributes, &signals);
  posix_spawnattr_setflags(&attributes,
                           POSIX_SPAWN_SETSID | POSIX_SPAWN_SETSIGMASK | POSIX_SPAWN_SETSIGDEF);

  const std::string& program = command.front();
  const int error_number = spawn_unseen({&files, &attributes, argument_pointers(command).data(),
                                         environment_without_preload().data()});
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error_number != 0) throw system_error(error_number, "start " + role, program);
}

}  // namespace

std::filesystem::path keeper_program() {
  return library_path->parent_path() / "vramp/vramp-keeper";
}

std::string start_detached(std::vector<std::string> arguments, const std::string& role,
                           const Deadline& deadline) {
  arguments.insert(arguments.begin(), keeper_program());
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0)
    throw system_error(errno, "start " + role, arguments.front());
  const Descriptor complaints(ends[0]);
  spawn_detached(arguments, role, Descriptor(ends[1]));
  std::string complaint = read_to_end(complaints.get(), role, deadline);
  complaint.erase(complaint.find_last_not_of(".\n") + 1);
  return complaint;
}

}  // namespace vramp::detail
