#include "keeper/process_evictions.hpp"

#include "base/random.hpp"

namespace vramp::detail {
namespace {

using Answered = Coordinator::Reply;

/// Nothing while the order is still being carried out.
std::optional<Answered> reply_of(const Session* session) {
  if (session == nullptr) return Answered::died;
  const TenancyRecord& tenancy = *session->tenancy;
  if (tenancy.is_silent(Deadline::Clock::now())) return Answered::dropped_out;
  if (tenancy.has_unanswered_order()) return std::nullopt;
  return tenancy.report.last_order.is_done ? Answered::done : Answered::dropped_out;
}

}  // namespace

void ProcessEvictions::start(std::span<Session* const> members) {
  std::vector<std::uint64_t> ids;
  std::vector<MemberState> states;
  for (const Session* member : members) {
    const TenantReport& report = member->tenancy->report;
    ids.push_back(report.id);
    states.push_back(report.phase == Phase::away
                         ? MemberState{Stage::partly_parked, WakeRule::on_call}
                         : MemberState());
  }
  const Stage goal = members.front()->tenancy->may_stay ? Stage::partly_parked : Stage::parked;
  evictions_.push_back(
      {Coordinator(Operation::sleep, goal, states), std::move(ids), unpredictable_number() | 1U});
}

void ProcessEvictions::advance(const FindTenant& find_tenant) {
  for (GroupEviction& eviction : evictions_) {
    for (std::size_t i = 0; i < eviction.members.size(); ++i) {
      if (!eviction.coordinator.is_awaited(i)) continue;
      if (const auto reply = reply_of(find_tenant(eviction.members[i])))
        eviction.coordinator.note(i, *reply);
    }
    while (const auto order = eviction.coordinator.next())
      send(eviction, *order, find_tenant(eviction.members[order->member]));
  }
  evictions_.remove_if(
      [](const GroupEviction& eviction) { return eviction.coordinator.is_finished(); });
}

void ProcessEvictions::send(GroupEviction& eviction, const Coordinator::Order& order,
                            Session* session) {
  const Step step = order.transition->step;
  if (session == nullptr) {
    eviction.coordinator.note(order.member, Answered::died);
  } else if (step == Step::request_wake) {
    session->send(WakeRequest{});
    eviction.coordinator.note(order.member, Answered::done);
  } else {
    TenancyRecord& tenancy = *session->tenancy;
    tenancy.last_order = ++last_serial_;
    tenancy.ordered_at = Deadline::Clock::now();
    tenancy.ordered_step = step;
    tenancy.was_displaced = tenancy.was_displaced || tenancy.report.want.resumes;
    session->send(Eviction{tenancy.last_order, step, tenancy.may_stay.value_or(GpuBytes()),
                           tenancy.is_preempted, eviction.meeting});
  }
}

}  // namespace vramp::detail
