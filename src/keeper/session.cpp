#include "keeper/session.hpp"

#include <poll.h>

#include "base/log.hpp"
#include "base/text.hpp"

namespace vramp::detail {

short Session::events() const noexcept {
  if (!outbox_.empty()) return POLLOUT;
  return request ? 0 : POLLIN;
}

void Session::on_ready(short events) noexcept {
  try {
    // Whatever a client that has hung up asked for is not done: it may have been interrupted.
    if ((events & (POLLHUP | POLLERR | POLLNVAL)) != 0) {
      close();
    } else if ((events & POLLOUT) != 0) {
      flush();
    } else if ((events & POLLIN) != 0) {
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
    send(Failure{Errc::keeper_failure, "keeper", "the keeper has reached its limit on open files",
                 "Drop some bundles, or start the keeper under a higher `ulimit -Hn`."});
    return;
  }
  try {
    request = Request{decode_message(packet.bytes), std::move(packet.descriptors)};
    requested_at = Deadline::Clock::now();
  } catch (const Error&) {
    // A client of another version learns ours from this reply's first bytes.
    send(Failure{Errc::keeper_failure, "keeper", "the keeper cannot read that message", ""});
    finish();
  }
}

void Session::send(const Message& message, std::shared_ptr<const Storage> storage) {
  if (!is_open()) return;
  outbox_.push_back({encode_message(message), std::move(storage)});
  flush();
}

void Session::finish() noexcept {
  finishing_ = true;
  flush();
}

void Session::flush() noexcept {
  try {
    for (; !outbox_.empty(); outbox_.pop_front()) {
      const Outgoing& next = outbox_.front();
      const SocketStatus status =
          send_packet(socket_, next.packet,
                      next.storage ? next.storage->descriptors : std::span<const Descriptor>());
      if (status == SocketStatus::would_block) return;
      if (status == SocketStatus::closed) break;
    }
  } catch (const std::exception& error) {
    log(text("closing a connection: {}", error.what()));
  }
  if (finishing_ || !outbox_.empty()) close();
}

void Session::close() noexcept {
  socket_ = {};
  outbox_.clear();
  claim.reset();
  used_storage.reset();
}

}  // namespace vramp::detail
