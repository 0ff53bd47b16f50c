#include "keeper/server.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>

#include "base/log.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

using Clock = Deadline::Clock;

/// Long enough for whoever started the keeper to connect.
constexpr std::chrono::milliseconds kLinger{500};

/// So that one client cannot take all of the keeper's descriptors.
std::ptrdiff_t most_connections_of_a_process() {
  return std::min(1024L, sysconf(_SC_OPEN_MAX) / 4);
}

}  // namespace

Server::Server(const KeeperDirectory& directory)
    : directory_(directory),
      ledger_(directory),
      catalog_(ledger_),
      admissions_(directory, catalog_, sessions_),
      desk_(catalog_, admissions_, sessions_) {
  listen();
}

void Server::listen() {
  unlink(directory_.socket().c_str());
  listener_ = listen_at(directory_.socket());
}

void Server::run(Stay stay) {
  for (auto last_busy = Clock::now(); Clock::now() - last_busy < kLinger;) {
    if (directory_is_removed()) return;  // Nobody could ever reach the memory again.
    poll_once();
    catalog_.forget_abandoned();
    desk_.serve();
    admissions_.serve();
    if (stay == Stay::for_good || !sessions_.empty() || !catalog_.entries().empty())
      last_busy = Clock::now();
    sessions_.remove_if([](const Session& session) { return !session.is_open(); });
  }
  unlink(directory_.socket().c_str());
}

void Server::poll_once() {
  const bool accepting = Clock::now() >= accept_again_;
  std::vector<pollfd> watched;
  watched.reserve(sessions_.size() + 1);
  for (const Session& session : sessions_) watched.push_back({session.fd(), session.events(), 0});
  watched.push_back({accepting ? listener_.get() : -1, POLLIN, 0});

  // Neither the death of a holder nor the removal of a file wakes poll().
  const bool restless = !accepting || catalog_.awaits_any() ||
                        (sessions_.empty() && catalog_.entries().empty()) ||
                        admissions_.is_restless();
  const int ready =
      retry_on_signal([&] { return poll(watched.data(), watched.size(), restless ? 20 : 1000); });
  if (ready < 0) throw system_error(errno, "wait for clients in", directory_.path().native());

  auto answer = watched.begin();
  for (Session& session : sessions_) session.on_ready(answer++->revents);
  if (answer->revents != 0) accept_clients();
  if (ready == 0 && access(directory_.socket().c_str(), F_OK) != 0) restore_files();
}

void Server::restore_files() {
  try {
    listen();
    catalog_.save();
    log("the socket was removed, so it is made again");
  } catch (const Error& error) {
    log(error.what());
  }
}

void Server::accept_clients() {
  // Bounded, so that a flood of connections cannot keep the keeper from those it has.
  for (int accepted = 0; accepted < 64; ++accepted) {
    Descriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!client) {
      if (errno != EAGAIN) accept_again_ = Clock::now() + std::chrono::milliseconds(100);
      return;
    }
    const ucred peer = peer_of(client);
    if (peer.uid != geteuid()) {
      log(text("refusing a connection from user {}", peer.uid));
    } else if (std::ranges::count(sessions_, peer.pid, &Session::pid) >=
               most_connections_of_a_process()) {
      log(text("refusing process {}, which has {} connections", peer.pid,
               most_connections_of_a_process()));
    } else {
      sessions_.emplace_back(std::move(client), peer.pid);
    }
  }
}

bool Server::directory_is_removed() const {
  struct stat status{};
  return fstat(directory_.descriptor().get(), &status) == 0 && status.st_nlink == 0;
}

}  // namespace vramp::detail
