#include "suspend/agent_link.hpp"

#include <poll.h>

#include "base/failure.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "suspend/first_release.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

std::optional<std::string> agent_label_of(const ProcessHandle& process) {
  for (const std::string& file : process.open_files()) {
    const std::string_view label = memory_file_label(file);
    if (label.starts_with(kAgentLabel)) return std::string(label);
  }
  return std::nullopt;
}

Error ended_process(pid_t pid) {
  return {Errc::not_found, std::to_string(pid), text("process {} has ended", pid)};
}

}  // namespace

std::optional<AgentLink> AgentLink::open(const ProcessHandle& process) {
  const auto label = agent_label_of(process);
  if (!label) return std::nullopt;
  Descriptor socket = connect_to(agent_address(*label));
  if (socket) {
    // Between vfork and exec, a child shows its parent's.
    if (peer_of(socket).pid != process.pid()) return std::nullopt;
    return AgentLink(process.pid(), std::move(socket));
  }
  process.require_alive();
  if (!agent_label_of(process)) return std::nullopt;
  throw Error(Errc::refused, std::to_string(process.pid()),
              text("the agent in process {} cannot be reached", process.pid()),
              "Run the command in the same network namespace, or container.");
}

void AgentLink::greet(const Deadline& deadline) {
  const auto limit = Deadline::Clock::now() + std::chrono::seconds(10);
  const auto is_late = [limit] { return Deadline::Clock::now() > limit; };
  try {
    ask({Step::status}, deadline.or_when(is_late));
  } catch (const Error&) {
    if (!is_late()) throw;
    throw Error(Errc::timed_out, std::to_string(pid_),
                text("the agent in process {} does not answer", pid_),
                "The process may be frozen, or unable to start a thread.");
  }
}

void AgentLink::ask(const AgentRequest& request, const Deadline& deadline,
                    std::span<const Descriptor> lent) {
  send(request, lent);
  std::string answer = receive(deadline);
  if (!is_of_first_release_ && !answer.starts_with(kEnvelopePrefix)) {
    is_of_first_release_ = true;  // It could not read the request, so it has done nothing.
    send(request, lent);
    answer = receive(deadline);
  }
  take_in(answer);
}

void AgentLink::send(const AgentRequest& request, std::span<const Descriptor> lent) {
  step_under_way_ = request.step;
  const std::string bytes =
      is_of_first_release_ ? first_release::encode(request) : encode_record(request);
  if (send_packet(socket_, bytes, lent) != SocketStatus::done) throw ended_process(pid_);
}

void AgentLink::await_reply(const Deadline& deadline) { take_in(receive(deadline)); }

std::string AgentLink::receive(const Deadline& deadline) {
  try {
    wait_for(socket_.get(), POLLIN, deadline, text("process {}", pid_));
  } catch (...) {
    abandon();
    throw;
  }
  Packet packet;
  if (receive_packet(socket_, packet) != SocketStatus::done) throw ended_process(pid_);
  return std::move(packet.bytes);
}

void AgentLink::take_in(std::string_view answer) {
  auto reply = first_release::decode_either<AgentReply>(answer);
  if (!reply) {
    throw Error(Errc::refused, std::to_string(pid_),
                text("the answer of process {} is malformed", pid_));
  }
  status_ = std::move(reply->status);
  reply->error.rethrow();
}

void AgentLink::abandon() {
  shutdown(socket_.get(), SHUT_WR);
  if (step_under_way_ == Step::drain || step_under_way_ == Step::save) {
    failure_of([&] {
      wait_for(socket_.get(), 0, Deadline::after(std::chrono::seconds(10)), "the agent");
    });
  }
  socket_ = {};
}

}  // namespace vramp::detail
