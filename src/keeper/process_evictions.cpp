#include "keeper/process_evictions.hpp"

namespace vramp::detail {
namespace {

using Answered = Coordinator::Reply;

/// Closing, draining and releasing take moments, so a member that needs longer may be stopped.
constexpr std::chrono::seconds kQuickStep{2};

/// A departure may write a whole GPU's memory to a slow disk.
constexpr std::chrono::minutes kDeparture{10};

/// Nothing while the order is still being carried out.
std::optional<Answered> reply_of(const Session* session) {
  if (session == nullptr) return Answered::died;
  const TenancyRecord& tenancy = *session->tenancy;
  if (tenancy.is_silent(Deadline::Clock::now())) return Answered::withdrawn;
  if (tenancy.owes_an_order()) return std::nullopt;
  return tenancy.report.last_order.is_done ? Answered::done : Answered::withdrawn;
}

}  // namespace

void ProcessEvictions::start(std::vector<std::uint64_t> members) {
  const std::vector<MemberState> running(members.size());
  walks_.push_back({Coordinator(Operation::sleep, Stage::parked, running), std::move(members)});
}

void ProcessEvictions::advance(const FindTenant& find_tenant) {
  for (Walk& walk : walks_) {
    for (std::size_t i = 0; i < walk.members.size(); ++i) {
      if (!walk.coordinator.is_awaited(i)) continue;
      if (const auto reply = reply_of(find_tenant(walk.members[i])))
        walk.coordinator.note(i, *reply);
    }
    while (const auto order = walk.coordinator.next())
      send(walk, *order, find_tenant(walk.members[order->member]));
  }
  walks_.remove_if([](const Walk& walk) { return walk.coordinator.is_finished(); });
}

void ProcessEvictions::send(Walk& walk, const Coordinator::Order& order, Session* session) {
  const Step step = order.transition->step;
  if (session == nullptr) {
    walk.coordinator.note(order.member, Answered::died);
  } else if (step == Step::summon) {
    session->send(Summons{});
    walk.coordinator.note(order.member, Answered::done);
  } else {
    TenancyRecord& tenancy = *session->tenancy;
    tenancy.last_order = ++last_serial_;
    tenancy.order_due = Deadline::Clock::now() + (step == Step::depart ? kDeparture : kQuickStep);
    session->send(Eviction{tenancy.last_order, step});
  }
}

}  // namespace vramp::detail
