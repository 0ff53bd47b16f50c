#include "agent/agent.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>

#include "agent/imaging.hpp"
#include "agent/suspender.hpp"
#include "agent/tenant.hpp"
#include "agent/visible_memory.hpp"
#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/random.hpp"
#include "base/record.hpp"
#include "base/socket.hpp"
#include "base/text.hpp"
#include "device/waiting.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

struct Agent {
  Mutex start_mutex;
  Descriptor listener GUARDED_BY(start_mutex);
  Descriptor marker GUARDED_BY(start_mutex);
  std::atomic<bool> gates_all{false};
  std::atomic<bool> claimed{false};
  std::atomic<int> commands_waiting{0};
};

/// One command's connection.
class Conversation {
 public:
  explicit Conversation(const Descriptor& socket) : socket_(socket) {}
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;

  ~Conversation() {
    if (has_claim() && tenant_ != nullptr) tenant_->note_command(false);
  }

  /// False once the command has gone.
  bool answer_next() {
    wait_for(socket_.get(), POLLIN, {}, "a command");
    Packet packet;  // A lock that comes with it lasts through the step, even if the command dies.
    const SocketStatus received = receive_packet(socket_, packet);
    if (received != SocketStatus::done) return received == SocketStatus::would_block;
    const SentError error = SentError::of(failure_of([&] { serve(packet); }));
    packet = {};
    if (has_claim() && tenant_ != nullptr) tenant_->note_command(true);
    AgentStatus status = suspender_.status();
    status.gated = agent_.gates_all;
    status.rotates_alone = tenant_ != nullptr && tenant_->settings().each;
    return send_packet(socket_, encode_record(AgentReply{status, error}), {}) == SocketStatus::done;
  }

 private:
  [[nodiscard]] bool has_claim() const noexcept { return claim_ && claim_->is_held(); }

  void serve(Packet& packet) {
    auto decoded = decode_record<AgentRequest>(packet.bytes);
    if (!decoded)
      throw Error(Errc::invalid_argument, "agent", "the agent cannot read that request");
    AgentRequest& request = *decoded;
    if (request.step == Step::status) return;
    if (request.step == Step::claim) {
      await_claim();
      return;
    }
    if (!has_claim()) throw Error(Errc::refused, "agent", "a step needs a claim");
    if (request.step == Step::detach) {
      detach_for_image(request);
    } else if (request.step == Step::adopt) {
      adopt_from_image(request);
    } else if (request.step == Step::take_filled) {
      suspender_.take_filled(request.uuid, std::move(packet.descriptors));
    } else if (request.step == Step::unshare) {
      suspender_.unshare(until_abandoned({}));
    } else {
      take_suspension_step(request);
    }
  }

  void await_claim() {
    ++agent_.commands_waiting;
    const auto failure = failure_of([&] {
      poll_until([&] { return has_claim() || claim_.emplace().is_held(); }, "another command",
                 until_abandoned({}));
    });
    --agent_.commands_waiting;
    if (failure) std::rethrow_exception(failure);
  }

  void take_suspension_step(AgentRequest& request) {
    if (request.purpose != SavePurpose::parking && request.step == Step::save)
      answer_queries_while_away();  // It may be restored asleep.
    if (request.step == Step::save || request.step == Step::save_and_evacuate) {
      const Suspender::Selection all =
          suspender_.select(std::nullopt, until_abandoned({}), request.purpose);
      if (request.folder.empty() && tenant_ != nullptr)
        request.folder = tenant_->save_folders(all.copy_bytes).preferred;
    }
    suspender_.take(request, until_abandoned(request.step == Step::drain
                                                 ? Deadline::after(patience(request.timeout_ms))
                                                 : Deadline()));
    if (request.step == Step::drain) suspender_.limit_termination_while_held();
  }

  /// Even an idle GPU takes a moment to say so.
  static Deadline::Clock::duration patience(std::int64_t milliseconds) {
    return std::chrono::milliseconds(
        std::clamp<std::int64_t>(milliseconds, 20, INT64_MAX / 2000000));
  }

  [[nodiscard]] Deadline until_abandoned(const Deadline& deadline) const {
    return deadline.or_when([fd = socket_.get()] {
      pollfd gone{fd, POLLRDHUP, 0};
      return poll(&gone, 1, 0) > 0;
    });
  }

  const Descriptor& socket_;  // It closes afterwards, which tells the command that all is settled.
  Agent& agent_ = process_local<Agent>();
  Suspender& suspender_ = Suspender::of_this_process();
  Tenant* tenant_ = Tenant::of_this_process();
  std::optional<AgentClaim> claim_;
};

void converse(const Descriptor& socket) {
  exempt_this_thread();
  for (Conversation conversation(socket); conversation.answer_next();) {
  }
}

}  // namespace

bool is_claim_awaited() noexcept { return process_local<Agent>().commands_waiting > 0; }

AgentClaim::AgentClaim() : is_held_(!process_local<Agent>().claimed.exchange(true)) {}

AgentClaim::~AgentClaim() {
  if (!is_held_) return;
  Suspender::of_this_process().release_unless_parked();
  process_local<Agent>().claimed = false;
}

void start_agent(Gated gated) {
  auto& agent = process_local<Agent>();
  const MutexLock lock(agent.start_mutex);
  if (gated == Gated::all) agent.gates_all = true;
  if (agent.marker) return;
  const std::string label = text("{}{:016x}", kAgentLabel, unpredictable_number());
  agent.listener = listen_at(agent_address(label));
  Descriptor marker = create_memory_file(label.c_str(), 0);
  Suspender::prepare_for_exit();
  serve_own_user(agent.listener, "vramp-agent", converse);
  agent.marker = std::move(marker);
}

}  // namespace vramp::detail
