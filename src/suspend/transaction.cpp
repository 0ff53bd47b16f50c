#include "suspend/transaction.hpp"

#include <unistd.h>

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "snapshot/parked_bytes.hpp"
#include "suspend/peers.hpp"
#include "suspend/roster.hpp"
#include "suspend/usage_elsewhere.hpp"

namespace vramp::detail {

Transaction::Transaction(pid_t pid, Deadline deadline)
    : root_(pid),
      deadline_(std::move(deadline)),
      directory_(KeeperDirectory::create(keeper_directory_setting())),
      footprints_(directory_.footprints()),
      process_locks_(directory_),
      family_(cuda_family(pid, &process_locks_, deadline_)) {
  require_cuda(pid, family_);
  for (const Member& member : family_) {
    report_.pids.push_back(member.pid());
    failure_of(
        [&] { works_together_ = works_together_ || has_gpu_peers(member.process().handle()); });
    if (member.state() <= ProcessState::checkpointed || member.state() == ProcessState::parked)
      continue;
    throw Error(Errc::refused, std::to_string(member.pid()),
                text("the driver gives the state of process {} as {}", member.pid(),
                     to_string(member.state())));
  }
}

std::vector<MemberState> Transaction::states() const {
  std::vector<MemberState> all;
  all.reserve(family_.size());
  for (const Member& member : family_) all.push_back({member.stage(), member.wake_rule()});
  return all;
}

void Transaction::tell_agents(const AgentRequest& request) {
  for (Member& member : family_) {
    if (member.agent() == nullptr) continue;
    member.begin(request, locks_);
    member.finish(request.step, member.stage(), deadline_);
  }
}

void Transaction::hand_filled(pid_t pid, const std::string& uuid,
                              std::span<const Descriptor> filled) {
  const auto member = std::ranges::find(family_, pid, &Member::pid);
  if (member != family_.end()) member->hand_filled(uuid, filled);
}

void Transaction::end_operation() {
  locks_ = {};
  room_.reset();
  gpus_.clear();
  host_claim_.reset();
  report_ = {.pids = report_.pids, .notes = {}};
}

bool Transaction::has_partly_parked_member() const {
  return std::ranges::find(family_, Stage::partly_parked, &Member::stage) != family_.end();
}

OrderUnderWay Transaction::begin(const Coordinator::Order& order, const AgentRequest& request,
                                 std::function<void()> afterwards) {
  Member& member = family_[order.member];
  const Transition& row = *order.transition;
  member.begin(request, locks_);
  OrderUnderWay finish = [this, &member, &row, then = std::move(afterwards)] {
    member.finish(row.step, row.to, deadline_);
    if (row.step == Step::restore) footprints_.remove(member.process().handle());
    report_.changed = true;
    then();
  };
  if (goes_in_parallel(row, request)) return finish;
  finish();
  return {};
}

// Members that work together wait for each other in a drain and in a wake. Elsewhere it only saves
// time, so it is left out where each member checks for room by itself.
bool Transaction::goes_in_parallel(const Transition& row, const AgentRequest& request) const {
  if (!works_together_) return false;
  if (row.step == Step::restore) return row.role != Transition::Role::undo;
  if (row.step != Step::save && row.step != Step::save_and_evacuate) return true;
  return !request.folder.empty() ||
         host_claim_.value_or(HostClaim()).bytes + kHostHeadroom <= host_memory().available;
}

void Transaction::unenroll() const {
  unenroll_if_only_suspended(directory_, root_.handle());
  for (const Member& member : family_)
    unenroll_if_only_suspended(directory_, member.process().handle());
}

void Transaction::count_regions(const Member& member) {
  if (member.agent() == nullptr) return;
  for (const auto& [uuid, bytes] : member.agent()->regions) report_.bytes += bytes;
  report_.copied_bytes += member.agent()->copied_bytes;
}

BytesByUuid Transaction::parked_regions() const {
  BytesByUuid sums;
  for (const Member& member : family_) {
    if (!is_away(member.stage()) || member.agent() == nullptr || !member.process().handle().alive())
      continue;
    for (const auto& [uuid, bytes] : member.agent()->regions) sums[uuid] += bytes;
    for (const auto& [uuid, bytes] : member.agent()->left) sums[uuid] -= bytes;
    for (const auto& [uuid, bytes] : member.agent()->prefilled) {
      if (bytes > 0) sums[uuid] -= static_cast<std::uint64_t>(bytes);
    }
    for (const auto& [uuid, bytes] : member.agent()->detached) sums[uuid] += bytes;
  }
  return sums;
}

Checkpointed Transaction::checkpointed(const Member& member) const {
  const ProcessHandle& process = member.process().handle();
  const AgentStatus* agent = member.agent();
  Footprint unknown;  // The agent's copy is no sign of what the driver holds.
  if (agent != nullptr) unknown.private_bytes = agent->host_bytes;
  return {footprints_.load<Footprint>(process).value_or(unknown), process.private_bytes()};
}

bool Transaction::has_checkpointed_this_process() const {
  return std::any_of(family_.begin(), family_.end(), [](const Member& member) {
    return member.pid() == getpid() && member.stage() == Stage::checkpointed;
  });
}

std::vector<GpuUsage> Transaction::gpu_usage() const {
  return has_checkpointed_this_process() ? read_gpu_usage_elsewhere(deadline_) : read_gpu_usage();
}

}  // namespace vramp::detail
