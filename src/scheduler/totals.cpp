#include "scheduler/totals.hpp"

#include <algorithm>

namespace vramp::detail {
namespace {

std::int64_t left_of(const GpuBytes& limits, const GpuBytes& taken, const std::string& uuid) {
  constexpr std::int64_t kUnlimited = std::int64_t{1} << 60U;
  const auto limit = limits.find(uuid);
  return limit != limits.end() ? limit->second - bytes_on(taken, uuid) : kUnlimited;
}

}  // namespace

Totals::Totals(const Situation& situation) : situation_(situation) {
  for (const Occupant& occupant : situation.occupants) {
    groups_[occupant.group].add(occupant);
    by_id_[occupant.id] = &occupant;
    add_to(held_, occupant.held);
    add_to(promised_, occupant.promised);
    if (occupant.phase == Phase::leaving)
      add_to(coming_, less(occupant.freed_by_eviction, occupant.staying));
    if (occupant.phase != Phase::returning) continue;
    for (const auto& [uuid, bytes] : occupant.held) arrivals_.insert(uuid);
  }
  evictable_ = coming_;
  for (auto& [id, group] : groups_) {
    if (!group.present.empty()) present_.push_back(&group);
    if (!group.is_evictable) continue;
    add_to(evictable_, group.freed_by_eviction);
    add_to(evictable_, group.staying);
  }
  for (const Occupant& occupant : situation.occupants) {
    if (!occupant.is_optional) continue;
    groups_.at(occupant.group).goes_before_contexts = std::ranges::any_of(
        occupant.held, [&](const auto& on) { return room_beside_all_contexts(on.first) >= 0; });
  }
}

std::int64_t Totals::left_in_budget(const std::string& uuid) const {
  return left_of(situation_.budget, held_, uuid);
}

std::int64_t Totals::available(const std::string& uuid, std::int64_t margin) const {
  return std::min(left_in_budget(uuid), left_of(situation_.free, promised_, uuid) - margin);
}

std::int64_t Totals::reclaimable(const Group& asker, const std::string& uuid) const {
  const std::int64_t own = bytes_on(asker.freed_by_eviction, uuid) + bytes_on(asker.staying, uuid);
  return bytes_on(evictable_, uuid) - (asker.is_evictable ? own : 0);
}

std::int64_t Totals::room_beside_all_contexts(const std::string& uuid) const {
  std::int64_t contexts = 0;
  std::int64_t largest = 0;  // Without its contexts.
  for (const auto& [id, group] : groups_) {
    if (!group.is_evictable) continue;
    contexts += bytes_on(group.contexts, uuid);
    largest =
        std::max(largest, bytes_on(group.freed_by_eviction, uuid) + bytes_on(group.staying, uuid) +
                              bytes_on(group.absent, uuid) - bytes_on(group.contexts, uuid));
  }
  return available(uuid, 0) + bytes_on(evictable_, uuid) - contexts - largest;
}

std::int64_t Totals::held_indefinitely(const Group& asker, const std::string& uuid) const {
  std::int64_t bytes = 0;
  for (const Group* group : present_) {
    const bool stays =
        group->priority > asker.priority ? group->is_protected_from(&asker) : group->is_long_busy;
    if (stays && group->is_evictable && group != &asker && !group->will_yield_to(asker))
      bytes += bytes_on(group->freed_by_eviction, uuid);
  }
  return bytes;
}

std::int64_t Totals::ceiling(std::uint64_t id, const std::string& uuid) const {
  const Occupant& asker = occupant(id);
  std::int64_t most =
      available(uuid, 0) + reclaimable(groups_.at(asker.group), uuid) + bytes_on(asker.held, uuid);
  for (const auto& [group_id, group] : groups_) {
    if (!group.is_evictable || group_id == asker.group) most -= bytes_on(group.absent, uuid);
  }
  return most + bytes_on(asker.absent, uuid);
}

GpuBytes Totals::short_of_reserve(const GpuBytes& taken) const {
  GpuBytes lack;
  for (const auto& [uuid, free] : situation_.free)
    lack[uuid] = situation_.reserve + bytes_on(taken, uuid) + bytes_on(promised_, uuid) - free;
  return lack;
}

std::vector<Group*> Totals::idle_groups(const Group* asker) {
  std::vector<Group*> found;
  std::ranges::copy_if(present_, std::back_inserter(found), [&](const Group* group) {
    return group != asker && group->can_evict_now() && !group->is_protected_from(asker);
  });
  std::ranges::stable_sort(found, std::greater(), [](const Group* group) {
    return std::pair(group->is_bundle, group->idle_ms);
  });
  return found;
}

std::vector<Group*> Totals::sleeping_groups(const Group* asker) {
  std::vector<Group*> sleepers = idle_groups(asker);
  std::erase_if(sleepers, [](const Group* group) { return !group->is_asleep; });
  return sleepers;
}

std::vector<Group*> Totals::busy_groups_that_yield_to(const Group& asker) {
  std::vector<Group*> found;
  std::ranges::copy_if(present_, std::back_inserter(found), [&](const Group* group) {
    return group != &asker && !group->is_idle && group->yields_now_to(asker);
  });
  std::ranges::stable_sort(
      found, {}, [](const Group* group) { return std::pair(group->priority, -group->running_ms); });
  return found;
}

void Totals::note_grant(Group& group, const GpuBytes& bytes) {
  add_to(held_, bytes);
  add_to(promised_, bytes);
  add_to(group.freed_by_eviction, bytes);
  if (group.is_evictable) add_to(evictable_, bytes);
  group.is_idle = false;
  group.is_moving = true;
}

void Totals::note_eviction(const Victim& victim) {
  Group& group = *victim.group;
  add_to(coming_, victim.freed());
  add_to(group.staying, less(group.freed_by_eviction, victim.freed()));
  group.freed_by_eviction.clear();
  group.present.clear();
  group.is_evicted = true;
}

}  // namespace vramp::detail
