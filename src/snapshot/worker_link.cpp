#include "snapshot/worker_link.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "base/detached.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/record.hpp"
#include "base/settings.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

void WorkerLink::connect(const std::string& uuid) {
  // The worker sends nothing unasked, so an event means that it has gone.
  if (pollfd gone{socket_.get(), POLLIN, 0}; socket_ && poll(&gone, 1, 0) == 0) return;
  const std::string name = keeper_directory_setting() / uuid;
  socket_ = connect_to(worker_address(name));
  if (!socket_) {
    const std::string complaint = start_detached({std::string(kWorkerArgument), name}, "the worker",
                                                 Deadline::after(kPatience));
    if (!complaint.empty()) throw Error(Errc::refused, "worker", complaint);
    socket_ = connect_to(worker_address(name));
  }
  if (socket_ && peer_of(socket_).uid != geteuid())
    throw Error(Errc::refused, "worker", "another user has taken the worker's socket");
}

void WorkerLink::offer(const std::string& uuid, std::span<const SharedSource* const> sources) {
  offered_.clear();
  try {
    std::vector<Descriptor> files;
    for (const SharedSource* source :
         sources.first(std::min(sources.size(), WorkerRequest::kMostSources))) {
      const auto file = source->file.lock();
      if (!file) continue;
      offered_.push_back({source->stamp, source->is_copy});
      files.push_back(duplicate(file->get(), "a source for the worker"));
    }
    connect(uuid);
    send({WorkerRequest::Verb::offer, offered_}, files);
  } catch (const std::exception& error) {
    log(text("the next wake does without the worker: {}", error.what()));
    disconnect();
  }
}

void WorkerLink::disconnect() noexcept {
  socket_ = {};
  offered_.clear();
}

bool WorkerLink::has_offered_a_copy() const {
  return std::ranges::any_of(offered_, &OfferedSource::is_copy);
}

std::vector<std::pair<FileStamp, std::uint32_t>> WorkerLink::list_pinned() {
  send({WorkerRequest::Verb::list_pinned});
  std::optional<Packet> packet;
  for (const auto asked = Deadline::Clock::now(); socket_ && !packet;)
    packet = receive(std::chrono::milliseconds(100), asked);
  const auto reply = packet ? decode_record<WorkerReply>(packet->bytes) : std::nullopt;
  std::vector<std::pair<FileStamp, std::uint32_t>> pinned;
  if (!reply) return pinned;
  for (const std::uint32_t number : reply->pinned) {
    if (number < offered_.size()) pinned.emplace_back(offered_[number].stamp, number);
  }
  return pinned;
}

void WorkerLink::send(const WorkerRequest& request, std::span<const Descriptor> descriptors) {
  if (!socket_) return;
  SocketStatus status = SocketStatus::closed;
  failure_of([&] { status = send_packet(socket_, encode_record(request), descriptors); });
  if (status != SocketStatus::done) disconnect();
}

std::optional<Packet> WorkerLink::receive(std::chrono::milliseconds time,
                                          Deadline::Clock::time_point owed_since) {
  if (!socket_) return std::nullopt;
  pollfd ready{socket_.get(), POLLIN, 0};
  poll(&ready, 1, static_cast<int>(time.count()));
  Packet packet;
  SocketStatus status = SocketStatus::closed;
  failure_of([&] { status = receive_packet(socket_, packet); });
  if (status == SocketStatus::done) return packet;
  if (status == SocketStatus::would_block) {
    if (Deadline::Clock::now() < owed_since + kPatience) return std::nullopt;
    // Its end of the socket is still open, so the pid is still its own. It is 0 in another
    // namespace.
    if (const pid_t worker = peer_of(socket_).pid; worker > 0) kill(worker, SIGKILL);
  }
  log("the worker has gone or is silent, and this process goes on without it");
  disconnect();
  return std::nullopt;
}

}  // namespace vramp::detail
