#include "scheduler/victims.hpp"

#include <algorithm>

namespace vramp::detail {
namespace {

bool helps(const GpuBytes& gain, const GpuBytes& lack) {
  return std::ranges::any_of(
      lack, [&](const auto& on) { return on.second > 0 && bytes_on(gain, on.first) > 0; });
}

}  // namespace

GpuBytes less(GpuBytes lack, const GpuBytes& gain) {
  add_to(lack, gain, -1);
  std::erase_if(lack, [](const auto& on) { return on.second <= 0; });
  return lack;
}

void Group::add(const Occupant& member) {
  is_evictable = is_evictable && member.is_evictable;
  is_bundle = member.is_bundle;
  add_to(absent, member.absent);
  add_to(contexts, member.context);
  priority = std::max(priority, member.priority);
  is_moving = is_moving || member.phase == Phase::leaving || member.phase == Phase::returning;
  if (member.phase == Phase::leaving) {
    is_idle = false;  // The rest of a group waits for the end of an eviction that is under way.
    add_to(staying, member.staying);
    return;
  }
  if (member.phase == Phase::away && !member.divisible) return;
  present.push_back(&member);
  add_to(freed_by_eviction, member.freed_by_eviction);
  add_to(divisible, member.divisible.value_or(GpuBytes()));
  is_divisible = is_divisible && member.divisible;
  is_asleep = is_asleep && member.phase == Phase::away;
  is_idle = is_idle && member.phase != Phase::returning && member.idle_ms != kNever;
  is_due = is_due && member.idle_limit_ms != kNever && member.idle_ms >= member.idle_limit_ms;
  is_long_busy = is_long_busy || member.busy_ms >= kLongBusyMs;
  is_newly_woken =
      is_newly_woken || (member.running_ms < kLeastRunMs && member.idle_ms < kFinishedIdleMs);
  idle_ms = std::min(idle_ms, member.idle_ms);
  running_ms = std::min(running_ms, member.running_ms);
  is_preemptible = is_preemptible && member.is_preemptible;
  // A slice of four times the swap keeps swapping under a fifth of the time.
  slice_ms = std::min(slice_ms, member.slice_ms) == kNever
                 ? kNever
                 : std::max({slice_ms, member.slice_ms, 4 * member.swap_ms});
}

bool Group::is_protected_from(const Group* asker) const {
  if (asker == nullptr || priority == asker->priority) return is_newly_woken;
  // Between the requests of a conversation, a lower priority would be preempted as it arrives.
  return priority > asker->priority && !is_asleep && idle_ms < kLeastRunMs;
}

bool Group::will_yield_to(const Group& asker) const {
  return is_evictable && is_preemptible &&
         (priority < asker.priority || (priority == asker.priority && slice_ms != kNever));
}

bool Group::yields_now_to(const Group& asker) const {
  return will_yield_to(asker) && !present.empty() && !is_moving && !is_protected_from(&asker) &&
         (priority < asker.priority || running_ms >= slice_ms);
}

GpuBytes Victim::enlarge(const GpuBytes& more) {
  if (!part) return {};
  const GpuBytes added = less(more, less(more, less(group->divisible, *part)));
  add_to(*part, added);
  return added;
}

void Victim::enlarge_with_earlier_parts() {
  GpuBytes quarter = group->absent;
  for (auto& [uuid, bytes] : quarter) bytes /= 4;
  enlarge(less(quarter, freed()));
}

std::vector<Victim> choose_victims(std::span<Group* const> candidates, GpuBytes& lack) {
  std::vector<Victim> victims;
  GpuBytes contexts;
  for (Group* group : candidates) {
    if (!helps(group->freed_by_eviction, lack)) continue;
    Victim& victim = victims.emplace_back(Victim{group});
    if (group->is_divisible) victim.part.emplace();
    victim.enlarge(lack);
    lack = less(lack, victim.freed());
    add_to(contexts, less(group->freed_by_eviction, victim.freed()));
  }
  if (less(lack, contexts).empty()) {
    std::ranges::stable_partition(victims, [&](const Victim& victim) {
      return victim.group->goes_before_contexts &&
             less(lack, victim.group->freed_by_eviction).empty();
    });
    for (Victim& victim : victims) {
      const GpuBytes context = less(victim.group->freed_by_eviction, victim.freed());
      if (!helps(context, lack)) continue;
      victim.part.reset();
      lack = less(lack, context);
    }
  }
  std::erase_if(victims, [](const Victim& victim) { return total_of(victim.freed()) == 0; });
  return victims;
}

}  // namespace vramp::detail
