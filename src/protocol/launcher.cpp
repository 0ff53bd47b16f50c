#include "protocol/launcher.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <vector>

#include "base/system_error.hpp"
#include "base/text.hpp"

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

/// In a session of its own, with default signals, and with `complaints` as its only tie to us.
pid_t spawn_detached(std::string program, std::string argument, const Descriptor& complaints) {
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

  const std::array<char*, 3> arguments{program.data(), argument.data(), nullptr};
  pid_t pid = 0;
  const int error_number = posix_spawn(&pid, program.c_str(), &files, &attributes, arguments.data(),
                                       environment_without_preload().data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error_number != 0) throw system_error(error_number, "start the keeper", program);
  return pid;
}

}  // namespace

std::filesystem::path keeper_program() {
  return library_path->parent_path() / "vramp/vramp-keeper";
}

void launch_keeper(const KeeperDirectory& directory, const Deadline& deadline) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) {
    throw system_error(errno, "start the keeper in", directory.path().native());
  }
  const Descriptor complaints(ends[0]);
  const pid_t first = spawn_detached(keeper_program(), directory.path(), Descriptor(ends[1]));
  // That process forks the keeper and exits at once. The keeper closes the pipe when it is ready.
  retry_on_signal([&] { return waitpid(first, nullptr, 0); });
  std::string complaint = read_to_end(complaints.get(), "the keeper", deadline);
  if (complaint.empty()) return;
  complaint.erase(complaint.find_last_not_of(".\n") + 1);
  throw Error(
      Errc::keeper_failure, directory.path(),
      text("the keeper did not start in {}: {}", quote(directory.path().native()), complaint));
}

}  // namespace vramp::detail
