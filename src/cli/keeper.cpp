#include <poll.h>
#include <unistd.h>

#include <csignal>

#include "base/child.hpp"
#include "base/detached.hpp"
#include "base/settings.hpp"
#include "base/socket.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "cli/commands.hpp"
#include "cli/terminal.hpp"
#include "protocol/connection.hpp"

namespace vramp::cli {

void keeper_in_foreground() {
  using namespace detail;
  const std::vector<std::string> command{
      keeper_program(), KeeperDirectory::create(keeper_directory_setting()).path(), "--foreground"};
  execv(command[0].c_str(), argument_pointers(command).data());
  throw system_error(errno, "run", command[0]);
}

// It sends no message, so it works for a keeper of any version, and for one that is stopped.
void stop_keeper() {
  using namespace detail;
  const auto directory = KeeperDirectory::open(keeper_directory_setting());
  const Descriptor connection = directory ? connect_to(directory->socket()) : Descriptor();
  if (!connection) {
    print("no keeper is running\n");
    return;
  }
  const pid_t keeper = peer_of(connection).pid;
  if (keeper <= 0) {
    throw Error(Errc::refused, "keeper", "the keeper runs in another PID namespace",
                "Stop it from there.");
  }
  if (kill(keeper, SIGTERM) != 0) throw system_error(errno, "stop", "the keeper");
  kill(keeper, SIGCONT);
  wait_for(connection.get(), POLLHUP, Deadline::after(kLongestSilence), "the keeper to exit");
  print(text("the keeper, process {}, has exited\n", keeper));
}

}  // namespace vramp::cli
