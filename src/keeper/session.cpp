#include "keeper/session.hpp"

#include <sys/epoll.h>

#include "base/log.hpp"
#include "base/text.hpp"

namespace vramp::detail {

std::uint32_t Session::events() const noexcept {
  if (!outbox_.empty()) return EPOLLOUT;
  return request ? 0U : EPOLLIN;
}

void Session::on_ready(std::uint32_t events) {
  changed_.insert(this);
  try {
    // Whatever a client that has hung up asked for is not done: it may have been interrupted.
    if ((events & (EPOLLHUP | EPOLLERR)) != 0) {
      close();
    } else if ((events & EPOLLOUT) != 0) {
      flush();
    } else if ((events & EPOLLIN) != 0) {
      read();
    }
  } catch (const std::exception& error) {
    log(text("closing a connection: {}", error.what()));
    close();
  }
}

void Session::read() {
  Packet packet;
  const SocketStatus status = receive_packet(socket_, packet);
  if (status == SocketStatus::closed) close();
  if (status != SocketStatus::done) return;
  if (packet.lost_descriptors) {
    send(keeper_has_no_descriptors());
    return;
  }
  try {
    request = Request{decode_message(packet.bytes), std::move(packet.descriptors)};
  } catch (const Error&) {
    // A client of another version learns ours from this reply's first bytes.
    send(Failure{Errc::keeper_failure, "keeper", "the keeper cannot read that message", ""});
    finish();
  }
}

void Session::send(const Message& message, SharedDescriptors descriptors) {
  if (!is_open()) return;
  outbox_.push_back({encode_message(message), std::move(descriptors)});
  flush();
}

void Session::say_waiting_for(const std::string& subject) {
  const auto now = Deadline::Clock::now();
  if (!outbox_.empty() || (subject == said_ && now < said_at_ + std::chrono::seconds(1))) return;
  said_ = subject;
  said_at_ = now;
  send(StillWaiting{subject});
}

void Session::end_request() {
  request.reset();
  changed_.insert(this);
}

void Session::finish() {
  finishing_ = true;
  flush();
}

void Session::flush() {
  changed_.insert(this);
  try {
    for (; !outbox_.empty(); outbox_.pop_front()) {
      const Outgoing& next = outbox_.front();
      const SocketStatus status =
          send_packet(socket_, next.packet,
                      next.descriptors ? *next.descriptors : std::span<const Descriptor>());
      if (status == SocketStatus::would_block) return;
      if (status == SocketStatus::closed) break;
    }
  } catch (const std::exception& error) {
    log(text("closing a connection: {}", error.what()));
  }
  if (finishing_ || !outbox_.empty()) close();
}

void Session::close() {
  is_open_ = false;
  outbox_.clear();
  changed_.insert(this);
}

}  // namespace vramp::detail
