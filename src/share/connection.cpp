#include "share/connection.hpp"

#include <poll.h>
#include <unistd.h>

#include <thread>

#include "base/system_error.hpp"
#include "base/text.hpp"
#include "share/keeper_directory.hpp"
#include "share/launcher.hpp"

namespace vramp::detail {
namespace {

constexpr std::string_view kKeeper = "the keeper";

Error keeper_trouble(const std::filesystem::path& directory, std::string_view trouble) {
  return {Errc::keeper_failure, directory,
          text("the keeper in {} {}", quote(directory.native()), trouble),
          "keeper.log in that directory may say why."};
}

}  // namespace

KeeperConnection::KeeperConnection(std::filesystem::path directory, StartKeeper start)
    : directory_(std::move(directory)), start_(start) {}

std::optional<Reply> KeeperConnection::request(const Message& message,
                                               std::span<const Descriptor> descriptors,
                                               const Deadline& deadline) {
  for (int attempt = 0; attempt < 10; ++attempt) {
    if (!socket_ && !connect(deadline)) return std::nullopt;
    if (send(message, descriptors, deadline)) {
      if (auto reply = receive(deadline)) return reply;
    }
    hang_up();
  }
  throw keeper_trouble(directory_, "keeps hanging up");
}

bool KeeperConnection::post(const Message& message, const Deadline& deadline) {
  return (socket_ || connect(deadline)) && send(message, {}, deadline);
}

std::optional<Reply> KeeperConnection::receive(const Deadline& deadline) {
  Packet packet;
  for (SocketStatus status{}; (status = receive_packet(socket_, packet)) != SocketStatus::done;) {
    if (status == SocketStatus::closed) {
      hang_up();
      return std::nullopt;
    }
    wait_for(socket_.get(), POLLIN, deadline, awaited_);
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
  awaited_ = kKeeper;
  if (std::holds_alternative<Claim>(message)) awaited_ += ", or another load of this model or name";
  if (const auto* wanted = std::get_if<AwaitName>(&message))
    awaited_ = "a process to create " + quote(wanted->name);
  if (std::holds_alternative<TenantReport>(message)) awaited_ = "room on the GPU";
  const std::string packet = encode_message(message);
  for (;;) {
    const SocketStatus status = send_packet(socket_, packet, descriptors);
    if (status != SocketStatus::would_block) return status == SocketStatus::done;
    wait_for(socket_.get(), POLLOUT, deadline, kKeeper);
  }
}

bool KeeperConnection::connect(const Deadline& deadline) {
  const auto directory = start_ == StartKeeper::always
                             ? std::optional(KeeperDirectory::create(directory_))
                             : KeeperDirectory::open(directory_);
  if (!directory) return false;
  // A keeper that is just starting or exiting holds the lock without listening.
  const auto give_up = Deadline::Clock::now() + std::chrono::seconds(10);
  for (std::chrono::milliseconds pause(0); !(socket_ = connect_to(directory->socket())); ++pause) {
    if (start_ != StartKeeper::always && !directory->has_ledger()) return false;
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
