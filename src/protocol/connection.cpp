#include "protocol/connection.hpp"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <cstdio>
#include <thread>
#include <utility>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "protocol/keeper_directory.hpp"
#include "protocol/launcher.hpp"
#include "protocol/remembered.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

constexpr std::string_view kKeeper = "the keeper";

std::atomic<bool> announces_long_waits{false};

Error keeper_trouble(const std::filesystem::path& directory, std::string_view trouble) {
  return {Errc::keeper_failure, directory,
          text("the keeper in {} {}", quote(directory.native()), trouble),
          "keeper.log in that directory may say why."};
}

}  // namespace

void announce_long_waits() noexcept { announces_long_waits = true; }

KeeperConnection::KeeperConnection(std::filesystem::path directory, StartKeeper start)
    : directory_(std::move(directory)), start_(start) {}

std::optional<Reply> KeeperConnection::request(const Message& message,
                                               std::span<const Descriptor> descriptors,
                                               const Deadline& deadline) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    if (!socket_ && !connect(deadline)) return std::nullopt;
    // A keeper that has hung up may have left its reason.
    send(message, descriptors, deadline);
    if (auto reply = receive(deadline)) return reply;
  }
  throw keeper_trouble(directory_, "keeps hanging up");
}

bool KeeperConnection::post(const Message& message, const Deadline& deadline) {
  return (socket_ || connect(deadline)) && send(message, {}, deadline);
}

std::optional<Reply> KeeperConnection::receive(const Deadline& deadline) {
  for (;;) {
    auto reply = next_message(deadline);
    if (reply && std::holds_alternative<UnknownMessage>(reply->message)) continue;
    const auto* waiting = reply ? std::get_if<StillWaiting>(&reply->message) : nullptr;
    if (waiting == nullptr) return reply;
    awaited_ = waiting->subject;
  }
}

std::optional<Reply> KeeperConnection::next_message(const Deadline& deadline) {
  Packet packet;
  for (SocketStatus status{}; (status = receive_packet(socket_, packet)) != SocketStatus::done;) {
    if (status == SocketStatus::closed) {
      hang_up();
      return std::nullopt;
    }
    await_keeper(POLLIN, deadline);
  }
  if (packet.lost_descriptors) {
    throw system_error(EMFILE, "receive memory from the keeper in", directory_);
  }
  Reply reply{{}, std::move(packet.descriptors)};
  try {
    reply.message = decode_message(packet.bytes);
  } catch (Error& error) {
    error.add_context(text("cannot use the keeper, process {}", peer_of(socket_).pid));
    throw;
  }
  if (const auto* failure = std::get_if<Failure>(&reply.message)) throw to_error(*failure);
  return reply;
}

bool KeeperConnection::send(const Message& message, std::span<const Descriptor> descriptors,
                            const Deadline& deadline) {
  asked_at_ = Deadline::Clock::now();
  awaited_.clear();
  if (const auto* wanted = std::get_if<AwaitName>(&message))
    awaited_ = "a process to create " + quote(wanted->name);
  const std::string packet = encode_message(message);
  for (;;) {
    const SocketStatus status = send_packet(socket_, packet, descriptors);
    if (status != SocketStatus::would_block) return status == SocketStatus::done;
    await_keeper(POLLOUT, deadline);
  }
}

// Silence is counted in slices and not by the clock, so that the time for which this process was
// itself stopped is not held against the keeper.
void KeeperConnection::await_keeper(short events, const Deadline& deadline) {
  constexpr std::chrono::milliseconds kSlice = 250ms;
  const std::string keeper = text("the keeper, process {}", peer_of(socket_).pid);
  for (std::chrono::milliseconds silence(0); silence < kLongestSilence;) {
    const auto slice =
        std::chrono::ceil<std::chrono::milliseconds>(deadline.next_check().value_or(kSlice));
    pollfd watched{.fd = socket_.get(), .events = events, .revents = 0};
    const int ready = poll(&watched, 1, static_cast<int>(slice.count()));
    if (ready > 0) return;
    if (ready == 0) silence += slice;
    const std::string& subject = awaited_.empty() || silence > 2 * kLongWait ? keeper : awaited_;
    deadline.check(subject);
    if (announces_long_waits && Deadline::Clock::now() - asked_at_ > kLongWait &&
        std::exchange(announced_, subject) != subject)
      std::fputs(text("vramp: waiting for {}\n", printable(subject)).c_str(), stderr);
  }
  throw Error(Errc::timed_out, directory_,
              text("timed out while waiting for {}, which has not answered for {} s", keeper,
                   kLongestSilence.count()),
              "If it is stopped, `kill -CONT` lets it go on with nothing lost.");
}

bool KeeperConnection::connect(const Deadline& deadline) {
  const auto is_needed = [&] {
    return start_ == StartKeeper::always || !RememberedNames(directory_).empty();
  };
  auto directory = KeeperDirectory::open(directory_);
  if (!directory && is_needed()) directory = KeeperDirectory::create(directory_);
  if (!directory) return false;
  // A keeper that is just starting or exiting holds the lock without listening.
  const auto give_up = Deadline::Clock::now() + std::chrono::seconds(10);
  for (std::chrono::milliseconds pause(0); !(socket_ = connect_to(directory->socket())); ++pause) {
    if (!is_needed() && !directory->has_ledger()) return false;
    if (Deadline::Clock::now() > give_up) throw keeper_trouble(directory_, "does not answer");
    deadline.check(kKeeper);
    std::this_thread::sleep_for(std::min(pause, std::chrono::milliseconds(50)));
    launch_keeper(*directory, deadline);
  }
  if (const uid_t uid = peer_of(socket_).uid; uid != geteuid()) {
    hang_up();
    throw keeper_trouble(directory_, text("runs as user {}, and this is user {}", uid, geteuid()));
  }
  return true;
}

}  // namespace vramp::detail
