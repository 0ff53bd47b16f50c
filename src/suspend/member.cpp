#include "suspend/member.hpp"

#include <unistd.h>

#include <algorithm>

#include "device/checkpoint_driver.hpp"
#include "suspend/reach.hpp"

namespace vramp::detail {
namespace {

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
  ReportedObstacle obstacle = agent ? agent->status().obstacle : ReportedObstacle();
  if (agent && agent->status().state.stage == Stage::running) {
    // Without the gate only the program knows a safe point. And what another tool has begun, the
    // driver has to finish.
    const bool can_hold = agent->status().gated || process.pid() == getpid();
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
    // The driver knows best whether it is checkpointed, since another tool may have restored it.
    stage_ = std::min(agent_->status().state.stage, Stage::parked);
    if (state == ProcessState::running && stage_ != Stage::running)
      state_ = is_away(stage_) ? ProcessState::parked : ProcessState::locked;
  } else if (state == ProcessState::locked) {
    stage_ = Stage::held;
  }
}

std::uint64_t Member::detached_bytes() const noexcept {
  std::uint64_t sum = 0;
  if (!agent_) return sum;
  for (const auto& [uuid, bytes] : agent_->status().detached) sum += bytes;
  return sum;
}

void Member::begin(const AgentRequest& request, const StepLocks& locks) {
  if (request.step == Step::restore)
    process_.handle().require_spare_descriptors(kRestoreDescriptors);
  if (!agent_) {
    take_by_driver(request);
  } else if (agent_->connected()) {
    // Another user's process could write to the file, or keep root's locks for ever.
    agent_->send(request, process_.handle().is_own_users() ? locks.descriptors()
                                                           : std::vector<Descriptor>());
  } else if (request.step != Step::release) {
    // An agent releases its process when the connection ends, but takes no other step.
    throw Error(Errc::refused, std::to_string(pid()), "the connection to its agent has ended");
  }
}

void Member::finish(Step step, Stage next, const Deadline& deadline) {
  const bool can_end = step == Step::drain || step == Step::save;
  if (agent_ && agent_->connected()) agent_->await_reply(can_end ? deadline : Deadline());
  stage_ = next;
}

void Member::hand_filled(const std::string& uuid, std::span<const Descriptor> filled) {
  if (agent_) agent_->ask({.step = Step::take_filled, .uuid = uuid}, {}, filled);
}

void Member::take_by_driver(const AgentRequest& request) {
  if (request.step == Step::drain) process_.lock(std::chrono::milliseconds(request.timeout_ms));
  if (request.step == Step::checkpoint) process_.checkpoint();
  if (request.step == Step::restore) process_.restore();
  if (request.step == Step::release && stage_ != Stage::closed) process_.unlock();
}

}  // namespace vramp::detail
