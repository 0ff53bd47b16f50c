#include "keeper/sessions.hpp"

#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <thread>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"

namespace vramp::detail {
namespace {

/// A process that holds all that it may still needs connections to list or to drop.
constexpr std::size_t kConnectionsForRequests = 16;

std::size_t most_attachments() {
  return static_cast<std::size_t>(std::min(1024L, sysconf(_SC_OPEN_MAX) / 4));
}

Failure too_many_connections() {
  return {Errc::refused, "keeper",
          text("this process has {} bundles and shared objects open, which is the most that the "
               "keeper allows",
               most_attachments()),
          "Close some. The limit is 1,024, or a quarter of the keeper's `ulimit -Hn` if less."};
}

/// The socket of a new client has room, so this does not block.
void turn_away(const Descriptor& client, const Failure& reason) {
  log(text("refusing a connection: {}", reason.cause));
  failure_of([&] { send_packet(client, encode_message(reason), {}); });
}

}  // namespace

Sessions::Sessions()
    : epoll_(epoll_create1(EPOLL_CLOEXEC)),
      spare_(eventfd(0, EFD_CLOEXEC)),
      wakes_(std::make_shared<Descriptor>(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK))) {
  watch(EPOLL_CTL_ADD, wakes_->get(), EPOLLIN);
}

void Sessions::listen_on(Descriptor listener) {
  watch(EPOLL_CTL_ADD, listener.get(), EPOLLIN);
  if (listener_) watch(EPOLL_CTL_DEL, listener_.get(), 0);
  listener_ = std::move(listener);
}

void Sessions::wait(std::chrono::milliseconds longest) {
  for (const Session* session : std::exchange(changed_, {})) {
    std::uint32_t& events = by_descriptor_.at(session->fd()).events;
    if (std::exchange(events, session->events()) != session->events())
      watch(EPOLL_CTL_MOD, session->fd(), events);
  }
  std::array<epoll_event, 256> ready{};
  const int count = retry_on_signal([&] {
    return epoll_wait(epoll_.get(), ready.data(), ready.size(), static_cast<int>(longest.count()));
  });
  if (count < 0) throw system_error(errno, "wait for", "clients");
  for (const epoll_event& event : std::span(ready).first(static_cast<std::size_t>(count))) {
    const int fd = event.data.fd;
    if (eventfd_t wakes = 0; fd == wakes_->get()) {
      eventfd_read(fd, &wakes);
    } else if (fd == listener_.get()) {
      accept_clients();
    } else {
      Session& session = *by_descriptor_.at(fd).session;
      const bool was_asking = session.request.has_value();
      session.on_ready(event.events);
      if (!was_asking && session.request) asking_.push_back(&session);
    }
  }
}

std::function<void()> Sessions::waker() const {
  return [wakes = wakes_] { eventfd_write(wakes->get(), 1); };
}

bool Sessions::remove_closed(const std::function<void(Session&)>& forget) {
  std::vector<Session*> closed;
  std::ranges::remove_copy_if(changed_, std::back_inserter(closed), &Session::is_open);
  for (Session* session : closed) {
    forget(*session);
    changed_.erase(session);
    if (session->request) asking_.remove(session);
    std::set<Session*>& siblings = by_pid_.at(session->pid);
    siblings.erase(session);
    if (siblings.empty()) by_pid_.erase(session->pid);
    watch(EPOLL_CTL_DEL, session->fd(), 0);
    by_descriptor_.erase(session->fd());
  }
  return !closed.empty();
}

std::optional<Failure> Sessions::obstacle_to_attaching(const Session& session) const {
  if (of_process(session.pid).size() <= most_attachments()) return std::nullopt;
  return too_many_connections();
}

void Sessions::watch(int operation, int fd, std::uint32_t events) const {
  epoll_event wanted{.events = events, .data = {.fd = fd}};
  if (epoll_ctl(epoll_.get(), operation, fd, &wanted) != 0)
    throw system_error(errno, "wait for", "clients");
}

void Sessions::accept_clients() {
  const auto accept_one = [&] {
    return Descriptor(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
  };
  // Bounded, so that a flood of connections cannot keep the keeper from those it has.
  for (int accepted = 0; accepted < 64; ++accepted) {
    if (Descriptor client = accept_one()) {
      admit(std::move(client));
    } else if (errno == EAGAIN) {
      return;
    } else if (errno == EMFILE && spare_) {
      spare_ = {};
      if (const Descriptor unlucky = accept_one()) turn_away(unlucky, keeper_has_no_descriptors());
      spare_ = Descriptor(eventfd(0, EFD_CLOEXEC));
      return;
    } else {
      // The machine is short of something. The pause keeps the loop from spinning meanwhile.
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      if (!spare_) spare_ = Descriptor(eventfd(0, EFD_CLOEXEC));
      return;
    }
  }
}

void Sessions::admit(Descriptor client) {
  const ucred peer = peer_of(client);
  if (peer.uid != geteuid()) {
    log(text("refusing a connection from user {}", peer.uid));
    return;
  }
  if (by_pid_.contains(peer.pid) &&
      of_process(peer.pid).size() >= most_attachments() + kConnectionsForRequests) {
    turn_away(client, too_many_connections());
    return;
  }
  const int fd = client.get();
  if (failure_of([&] { watch(EPOLL_CTL_ADD, fd, EPOLLIN); })) {
    turn_away(client, keeper_has_no_descriptors());
    return;
  }
  auto session = std::make_unique<Session>(std::move(client), peer.pid, changed_);
  by_pid_[peer.pid].insert(session.get());
  by_descriptor_[fd] = {std::move(session), EPOLLIN};
}

}  // namespace vramp::detail
