#include "base/child.hpp"

#include <poll.h>
#include <spawn.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <utility>

#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {

std::vector<char*> argument_pointers(const std::vector<std::string>& words) {
  std::vector<char*> pointers;
  pointers.reserve(words.size() + 1);
  for (const std::string& word : words) pointers.push_back(const_cast<char*>(word.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// A socket, since writing to a pipe that the program has left would raise SIGPIPE.
Child::Child(const std::vector<std::string>& command) : program_(command.at(0)) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    throw system_error(errno, "start", program_);
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  const std::vector<char*> arguments = argument_pointers(command);
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_adddup2(&files, theirs.get(), STDIN_FILENO);
  posix_spawn_file_actions_adddup2(&files, theirs.get(), STDOUT_FILENO);
  const int error_number =
      posix_spawnp(&pid_, program_.c_str(), &files, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&files);
  if (error_number != 0) throw system_error(error_number, "start", program_);
}

Child::~Child() {
  // If the program reaps children by itself, the number may be another process's by now.
  if (pid_ == 0 || waitpid(pid_, nullptr, WNOHANG) != 0) return;
  kill(pid_, SIGKILL);
  retry_on_signal([&] { return waitpid(pid_, nullptr, 0); });
}

bool Child::has_ended() const noexcept {
  pollfd watched{socket_.get(), POLLRDHUP, 0};
  return poll(&watched, 1, 0) > 0;
}

void Child::write(std::string_view input) {
  if (retry_on_signal(
          [&] { return send(socket_.get(), input.data(), input.size(), MSG_NOSIGNAL); }) < 0)
    throw system_error(errno, "write to", program_);
}

std::string Child::read_line(const Deadline& deadline) {
  for (std::string line;;) {
    wait_for(socket_.get(), POLLIN, deadline, program_);
    char next = 0;
    if (retry_on_signal([&] { return read(socket_.get(), &next, 1); }) != 1) {
      throw Error(std::make_error_code(std::errc::broken_pipe), program_,
                  text("{} has ended early", quote(program_)));
    }
    if (next == '\n') return line;
    line += next;
  }
}

std::string Child::finish(const Deadline& deadline) {
  std::string output = read_to_end(socket_.get(), program_, deadline);
  int status = 0;
  const pid_t pid = std::exchange(pid_, 0);
  retry_on_signal([&] { return waitpid(pid, &status, 0); });
  if (status == 0) return output;
  throw Error(std::make_error_code(std::errc::no_child_process), program_,
              text("{} has failed", quote(program_)));
}

}  // namespace vramp::detail
