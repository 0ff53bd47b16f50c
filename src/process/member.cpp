#include "process/member.hpp"

#include <unistd.h>

#include "device/checkpoint_driver.hpp"
#include "process/reach.hpp"

namespace vramp::detail {
namespace {

Stage stage_after(Step step) {
  switch (step) {
    case Step::hold:
      return Stage::held;
    case Step::save:
    case Step::wake:
      return Stage::saved;
    case Step::evacuate:
    case Step::restore:
      return Stage::parked;
    case Step::checkpoint:
      return Stage::checkpointed;
    default:
      return Stage::running;
  }
}

/// NVML starts the driver through a private entry, which passes no hook, and the driver then counts
/// the process as running CUDA. Until it has a context it holds nothing on any GPU, and a
/// checkpoint would only make its calls of NVML hang.
bool only_uses_nvml(pid_t pid) {
  return has_mapped(pid, "/libnvidia-ml.so") && !has_cuda_context(pid);
}

}  // namespace

std::optional<Member> Member::of(const Process& process, Purpose purpose,
                                 const Deadline& deadline) {
  auto agent = reach(process.handle(), [&](pid_t /*pid*/) {
    auto link = AgentLink::open(process.handle());
    if (link) link->greet(deadline);
    if (link && purpose == Purpose::change) link->ask({Step::claim}, deadline);
    return link;
  });
  const auto value = reach(process.handle(), driver_process_state);
  if (!value) return std::nullopt;
  const auto state = static_cast<ProcessState>(*value);
  if (!agent && state == ProcessState::running && only_uses_nvml(process.pid()))
    return std::nullopt;
  std::string obstacle = agent ? agent->status().obstacle : "";
  if (agent && agent->status().stage == Stage::running) {
    // Without the gate only the program knows a safe point. And what another tool has begun, the
    // driver has to finish.
    const bool can_hold = agent->status().gated != 0 || process.pid() == getpid();
    if (state != ProcessState::running || !can_hold) agent.reset();
  }
  Member member(process, state, std::move(agent));
  member.obstacle_ = std::move(obstacle);
  return member;
}

Member::Member(Process process, ProcessState state, std::optional<AgentLink> agent)
    : process_(std::move(process)), state_(state), agent_(std::move(agent)) {
  if (state == ProcessState::checkpointed) {
    stage_ = Stage::checkpointed;
  } else if (agent_) {
    stage_ = agent_->status().stage;
    if (state == ProcessState::running && stage_ != Stage::running)
      state_ = stage_ == Stage::parked ? ProcessState::parked : ProcessState::locked;
  } else if (state == ProcessState::locked) {
    stage_ = Stage::held;
  }
}

void Member::take(const AgentRequest& request, const Deadline& deadline, const Descriptor& lent) {
  // The driver opens its devices anew, and a restore that fails is final.
  if (request.step == Step::restore) process_.handle().require_spare_descriptors(64);
  if (!agent_) {
    take_by_driver(request);
  } else {
    const bool can_end = request.step == Step::hold || request.step == Step::save;
    try {
      agent_->ask(request, can_end ? deadline : Deadline(), {&lent, 1});
    } catch (...) {
      if (!agent_->connected()) stage_ = Stage::running;
      throw;
    }
  }
  stage_ = stage_after(request.step);
}

bool Member::detain() {
  if (!agent_ || agent_->status().is_asleep == 0 || stage_ < Stage::parked) return false;
  agent_->ask({Step::detain});
  return true;
}

void Member::take_by_driver(const AgentRequest& request) {
  if (request.step == Step::hold) process_.lock(std::chrono::milliseconds(request.timeout_ms));
  if (request.step == Step::checkpoint) process_.checkpoint();
  if (request.step == Step::restore) process_.restore();
  if (request.step == Step::release) process_.unlock();
}

}  // namespace vramp::detail
