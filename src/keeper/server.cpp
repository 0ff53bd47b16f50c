#include "keeper/server.hpp"

#include <sys/stat.h>
#include <unistd.h>

#include "base/log.hpp"
#include "protocol/remembered.hpp"

namespace vramp::detail {
namespace {

using Clock = Deadline::Clock;

/// Long enough for whoever started the keeper to connect.
constexpr std::chrono::milliseconds kLinger{500};

}  // namespace

Server::Server(const KeeperDirectory& directory)
    : directory_(directory),
      ledger_(directory),
      catalog_(ledger_),
      admissions_(directory, catalog_, sessions_),
      dispatcher_(catalog_, admissions_, sessions_) {
  for (const BundleRecord& bundle : RememberedNames(directory.path()).all())
    catalog_.recall(bundle);
  listen();
}

void Server::listen() {
  unlink(directory_.socket().c_str());
  sessions_.listen_on(listen_at(directory_.socket()));
}

void Server::run(Stay stay) {
  for (auto last_busy = Clock::now();;) {
    if (directory_is_removed()) return;  // Nobody could ever reach the memory again.
    sessions_.wait(longest_sleep());
    // The time alone never ends the keeper, since any step can stall for longer than kLinger.
    if (stay == Stay::for_good || !sessions_.empty() || !catalog_.entries().empty()) {
      last_busy = Clock::now();
    } else if (Clock::now() - last_busy >= kLinger) {
      break;
    }
    if (Clock::now() >= next_look_at_files_) look_at_files();
    serve();
  }
  unlink(directory_.socket().c_str());
}

// Neither the death of a holder nor the removal of a file ends the sleep.
std::chrono::milliseconds Server::longest_sleep() const {
  const bool needs_timer = !catalog_.awaited().empty() ||
                           (sessions_.empty() && catalog_.entries().empty()) ||
                           admissions_.needs_timer();
  return needs_timer ? Admissions::kTick : std::chrono::seconds(1);
}

// Sending can find that a client has gone, and what that client held can free another's request.
void Server::serve() {
  remove_closed_sessions();
  for (bool has_news = true; has_news; has_news = remove_closed_sessions()) {
    dispatcher_.serve();
    admissions_.serve();
  }
}

bool Server::remove_closed_sessions() {
  return sessions_.remove_closed([&](Session& session) {
    admissions_.forget(session);
    dispatcher_.forget(session);
  });
}

void Server::look_at_files() {
  const auto start = Clock::now();
  catalog_.forget_abandoned();
  catalog_.save_unsaved();
  if (access(directory_.socket().c_str(), F_OK) != 0 && !directory_is_removed()) {
    try {
      listen();
      catalog_.save_all();
      log("the socket was removed, so it is made again");
    } catch (const Error& error) {
      log(error.what());
    }
  }
  // With thousands of names awaited a look takes a while, and it must not crowd out the handovers.
  next_look_at_files_ = start + Admissions::kTick + (10 * (Clock::now() - start));
}

bool Server::directory_is_removed() const {
  struct stat status{};
  return fstat(directory_.descriptor().get(), &status) == 0 && status.st_nlink == 0;
}

}  // namespace vramp::detail
