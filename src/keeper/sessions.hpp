#pragma once

#include <chrono>
#include <functional>
#include <list>
#include <map>
#include <unordered_map>

#include "keeper/session.hpp"

namespace vramp::detail {

/// The keeper's socket and all its connections. A round of work touches only the sessions that
/// have something to say or to send, so those that merely hold a bundle cost nothing.
class Sessions {
 public:
  Sessions();

  /// Accepts connections from `listener` from now on, in place of the last one.
  void listen_on(Descriptor listener);

  /// Sleeps until something happens or the time is up. Then it reads requests and accepts clients.
  void wait(std::chrono::milliseconds longest);

  /// Returns a function that ends the current or the next wait(), and that any thread may call.
  [[nodiscard]] std::function<void()> waker() const;

  /// Destroys the sessions that have closed, each after `forget` has been called for it, and
  /// returns whether there were any.
  bool remove_closed(const std::function<void(Session&)>& forget);

  /// The sessions that have a request, the oldest first. Whoever ends a request removes it here.
  [[nodiscard]] std::list<Session*>& asking() noexcept { return asking_; }

  [[nodiscard]] const std::set<Session*>& of_process(pid_t pid) const { return by_pid_.at(pid); }
  [[nodiscard]] bool empty() const noexcept { return by_descriptor_.empty(); }

  /// Why the session's process may not hold one more bundle or object, if there is a reason. That
  /// keeps one client from taking all of the keeper's descriptors.
  [[nodiscard]] std::optional<Failure> obstacle_to_attaching(const Session& session) const;

 private:
  struct Watched {
    std::unique_ptr<Session> session;
    std::uint32_t events = 0;
  };

  void watch(int operation, int fd, std::uint32_t events) const;
  void accept_clients();
  void admit(Descriptor client);

  Descriptor epoll_;
  Descriptor listener_;
  Descriptor spare_;  // Closed to accept a client, and tell it so, when no descriptor is left.
  std::shared_ptr<Descriptor> wakes_;
  std::unordered_map<int, Watched> by_descriptor_;
  std::map<pid_t, std::set<Session*>> by_pid_;
  std::set<Session*> changed_;
  std::list<Session*> asking_;
};

}  // namespace vramp::detail
