#include "keeper/process_evictions.hpp"

namespace vramp::detail {
namespace {

using Answered = Coordinator::Reply;

/// Closing, draining and releasing take moments, so a member that needs longer may be stopped.
constexpr std::chrono::seconds kQuickStep{2};

/// Saving may write a whole GPU's memory to a slow disk.
constexpr std::chrono::minutes kSavingStep{10};

/// Nothing while the order is still being carried out.
std::optional<Answered> reply_of(const Session* session) {
  if (session == nullptr) return Answered::died;
  const TenancyRecord& tenancy = *session->tenancy;
  if (tenancy.is_silent(Deadline::Clock::now())) return Answered::dropped_out;
  if (tenancy.has_unanswered_order()) return std::nullopt;
  return tenancy.report.last_order.is_done ? Answered::done : Answered::dropped_out;
}

}  // namespace

void ProcessEvictions::start(std::vector<std::uint64_t> members) {
  const std::vector<MemberState> running(members.size());
  evictions_.push_back({Coordinator(Operation::sleep, Stage::parked, running), std::move(members)});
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
    tenancy.order_due =
        Deadline::Clock::now() + (step == Step::save_and_evacuate ? kSavingStep : kQuickStep);
    session->send(Eviction{tenancy.last_order, step});
  }
}

}  // namespace vramp::detail
