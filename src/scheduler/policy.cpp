#include "scheduler/policy.hpp"

#include <algorithm>

namespace vramp::detail {
namespace {

constexpr std::int64_t kUnlimited = std::int64_t{1} << 60U;

/// Granted beyond an allocation where there is plenty, so that the next ones need not ask.
constexpr std::int64_t kSlack = std::int64_t{256} << 20U;

/// What remains of `lack` on each GPU once `gain` has come.
GpuBytes less(GpuBytes lack, const GpuBytes& gain) {
  add_to(lack, gain, -1);
  std::erase_if(lack, [](const auto& on) { return on.second <= 0; });
  return lack;
}

struct Group {
  std::vector<const Occupant*> running;
  bool is_evictable = true;
  bool is_bundle = false;
  bool is_idle = true;
  bool is_due = true;
  bool has_run = true;
  bool is_evicted = false;
  bool is_long_busy = false;
  std::int64_t idle_ms = INT64_MAX;
  GpuBytes freed_by_eviction;  // Without what is on its way already.
  GpuBytes absent;

  void add(const Occupant& member) {
    is_evictable = is_evictable && member.is_evictable;
    is_bundle = member.is_bundle;
    add_to(absent, member.absent);
    // The rest of a group waits for the end of an eviction that is under way.
    if (member.phase == Phase::leaving) is_idle = false;
    if (member.phase == Phase::away || member.phase == Phase::leaving) return;
    add_to(freed_by_eviction, member.freed_by_eviction);
    running.push_back(&member);
    is_idle = is_idle && member.phase == Phase::running && member.idle_ms != kNever;
    is_due = is_due && member.idle_limit_ms != kNever && member.idle_ms >= member.idle_limit_ms;
    is_long_busy = is_long_busy || member.busy_ms >= kLongBusyMs;
    has_run = has_run && member.running_ms >= kLeastRunMs;
    idle_ms = std::min(idle_ms, member.idle_ms);
  }

  [[nodiscard]] bool can_evict_now() const { return is_evictable && is_idle && !running.empty(); }
};

class Round {
 public:
  explicit Round(const Situation& situation) : situation_(situation) {
    for (const Occupant& occupant : situation.occupants) {
      groups_[occupant.group].add(occupant);
      by_id_[occupant.id] = &occupant;
      add_to(held_, occupant.held);
      add_to(promised_, occupant.promised);
      if (occupant.phase == Phase::leaving) add_to(coming_, occupant.freed_by_eviction);
    }
  }

  std::vector<Decision> run() {
    // None may wait in front of one that cannot be evicted meanwhile.
    std::vector<RoomRequest> queue = situation_.queue;
    std::ranges::stable_partition(queue, [](const RoomRequest& one) { return one.want.is_urgent; });
    std::ranges::stable_partition(queue, [&](const RoomRequest& one) { return has_begun(one); });
    for (const RoomRequest& request : queue) consider(request);
    for (auto& [id, group] : groups_) {
      const auto waits = [&, id = id](const RoomRequest& one) {
        return by_id_.at(one.occupant)->group == id;
      };
      if (group.can_evict_now() && group.is_due && std::ranges::none_of(queue, waits))
        evict(group, Decision::Kind::evict_as_idle, 0);
    }
    if (!situation_.has_one_offs) keep_to_the_budget();
    return decisions_;
  }

  [[nodiscard]] std::int64_t ceiling(std::uint64_t id, const std::string& uuid) const {
    const Occupant& asker = *by_id_.at(id);
    std::int64_t most =
        available(uuid, 0) + reclaimable(asker.group, uuid) + bytes_on(asker.held, uuid);
    for (const auto& [group_id, group] : groups_) {
      if (!group.is_evictable || group_id == asker.group) most -= bytes_on(group.absent, uuid);
    }
    return most + bytes_on(asker.absent, uuid);
  }

 private:
  [[nodiscard]] bool has_begun(const RoomRequest& request) const {
    return by_id_.at(request.occupant)->phase == Phase::returning;
  }

  static std::int64_t left_of(const GpuBytes& limits, const GpuBytes& taken,
                              const std::string& uuid) {
    return limits.contains(uuid) ? limits.at(uuid) - bytes_on(taken, uuid) : kUnlimited;
  }

  [[nodiscard]] std::int64_t available(const std::string& uuid, std::int64_t margin) const {
    return std::min(left_of(situation_.budget, held_, uuid),
                    left_of(situation_.free, promised_, uuid) - margin);
  }

  [[nodiscard]] std::int64_t reclaimable(std::uint64_t asking_group,
                                         const std::string& uuid) const {
    std::int64_t bytes = bytes_on(coming_, uuid);
    for (const auto& [id, group] : groups_) {
      if (group.is_evictable && id != asking_group)
        bytes += bytes_on(group.freed_by_eviction, uuid);
    }
    return bytes;
  }

  [[nodiscard]] std::int64_t bytes_of_long_busy_groups(std::uint64_t asking_group,
                                                       const std::string& uuid) const {
    std::int64_t bytes = 0;
    for (const auto& [id, group] : groups_) {
      if (group.is_evictable && id != asking_group && group.is_long_busy)
        bytes += bytes_on(group.freed_by_eviction, uuid);
    }
    return bytes;
  }

  /// What `want` lacks on each GPU, with `more(uuid)` added to the room there.
  template <class More>
  [[nodiscard]] GpuBytes lack_of(const Want& want, More more) const {
    GpuBytes lack;
    for (const auto& [uuid, bytes] : want.bytes) {
      // The margin is needed only beside the first part.
      const std::int64_t beside = bytes_on(want.margin, uuid);
      const std::int64_t first = want.resumes ? bytes_on(want.minimum_to_start, uuid) : bytes;
      const std::int64_t missing =
          std::max(bytes - available(uuid, 0), first - available(uuid, beside)) - more(uuid);
      if (missing > 0 && bytes > 0) lack[uuid] = missing;
    }
    return lack;
  }

  void consider(const RoomRequest& request) {
    const Want& want = request.want;
    const std::uint64_t group = by_id_.at(request.occupant)->group;
    if (groups_[group].is_evicted) return;  // It asks again when it is back.
    const bool is_first = !has_head_;
    if ((is_first || !want.resumes) && lack_of(want, [&](const std::string& uuid) {
                                         return -bytes_on(kept_for_head_, uuid);
                                       }).empty()) {
      grant_whole(request);
      return;
    }
    const GpuBytes hopeless =
        lack_of(want, [&](const std::string& uuid) { return reclaimable(group, uuid); });
    if (situation_.is_settling) {
      has_head_ = has_head_ || hopeless.empty();
      return;
    }
    // Until it has stalled, what it has just taken is counted twice.
    const bool is_under_way = has_begun(request) && !want.is_stalled;
    if (!hopeless.empty() && !is_under_way) {
      if (!want.resumes || has_begun(request)) refuse(request, hopeless);
      return;
    }
    const GpuBytes lack_without_busy_groups = lack_of(want, [&](const std::string& uuid) {
      return reclaimable(group, uuid) - bytes_of_long_busy_groups(group, uuid);
    });
    if (!lack_without_busy_groups.empty() && !is_under_way) {
      if (want.patience_ms == 0 || has_begun(request)) refuse(request, lack_without_busy_groups);
      return;
    }
    make_room_for(request, is_under_way);
  }

  void make_room_for(const RoomRequest& request, bool is_under_way) {
    const Want& want = request.want;
    const std::uint64_t group = by_id_.at(request.occupant)->group;
    const bool is_first = !has_head_;
    GpuBytes lack = lack_of(want, [&](const std::string& uuid) { return bytes_on(coming_, uuid); });
    GpuBytes certain_lack = less(lack, situation_.possibly_counted_twice);
    const std::vector<Group*> victims =
        is_first && !is_under_way ? choose_victims(group, certain_lack) : std::vector<Group*>();
    for (const Group* victim : victims) lack = less(lack, victim->freed_by_eviction);
    if (want.patience_ms == 0 && (!is_first || !certain_lack.empty())) {
      refuse(request, lack_of(want, [](const std::string& /*uuid*/) { return 0; }));
      return;
    }
    if (!is_first) return;
    has_head_ = true;
    for (Group* victim : victims) evict(*victim, Decision::Kind::evict_for_room, request.occupant);
    if (!lack.empty() && !is_under_way) return;
    kept_for_head_ = want.bytes;
    if (want.resumes) grant_part(request);
    for (auto& [uuid, bytes] : kept_for_head_)
      bytes = std::max<std::int64_t>(0, bytes - bytes_on(coming_, uuid));
  }

  /// Takes what they free off `lack`.
  std::vector<Group*> choose_victims(std::uint64_t asking_group, GpuBytes& lack) {
    std::vector<Group*> candidates;
    for (auto& [id, group] : groups_) {
      if (id != asking_group && group.can_evict_now() && group.has_run)
        candidates.push_back(&group);
    }
    std::ranges::stable_sort(candidates, std::greater(), [](const Group* group) {
      return std::pair(group->is_bundle, group->idle_ms);
    });
    std::vector<Group*> chosen;
    for (Group* group : candidates) {
      if (std::ranges::none_of(lack, [&](const auto& on) {
            return bytes_on(group->freed_by_eviction, on.first) > 0;
          }))
        continue;
      lack = less(lack, group->freed_by_eviction);
      chosen.push_back(group);
    }
    return chosen;
  }

  void keep_to_the_budget() {
    GpuBytes excess;
    for (const auto& [uuid, budget] : situation_.budget) {
      const std::int64_t bytes = bytes_on(held_, uuid) - bytes_on(coming_, uuid) - budget;
      // A context is counted only once it is there, and may pass the budget by a little.
      if (bytes > budget / 16) excess[uuid] = bytes;
    }
    for (Group* victim : choose_victims(0, excess))
      evict(*victim, Decision::Kind::evict_for_budget, 0);
  }

  void evict(Group& group, Decision::Kind kind, std::uint64_t for_whom) {
    for (const Occupant* member : group.running)
      decisions_.push_back({kind, member->id, member->freed_by_eviction, for_whom});
    add_to(coming_, group.freed_by_eviction);
    group.freed_by_eviction.clear();
    group.running.clear();
    group.is_evicted = true;
  }

  void grant(const RoomRequest& request, const GpuBytes& bytes) {
    add_to(held_, bytes);
    add_to(promised_, bytes);
    Group& group = groups_[by_id_.at(request.occupant)->group];
    add_to(group.freed_by_eviction, bytes);
    group.is_idle = false;
    decisions_.push_back({Decision::Kind::grant, request.occupant, bytes});
  }

  void grant_whole(const RoomRequest& request) {
    GpuBytes bytes = request.want.bytes;
    for (auto& [uuid, count] : bytes) {
      if (!request.want.resumes && !has_head_ && available(uuid, 0) - count >= 8 * kSlack)
        count += kSlack;
    }
    grant(request, bytes);
  }

  /// The rest is on its way, so it can fill the first pieces meanwhile.
  void grant_part(const RoomRequest& request) {
    GpuBytes part;
    for (const auto& [uuid, bytes] : request.want.bytes) {
      const std::int64_t first = bytes_on(request.want.minimum_to_start, uuid);
      if (first > 0 && available(uuid, bytes_on(request.want.margin, uuid)) < first) return;
      part[uuid] = std::clamp<std::int64_t>(available(uuid, 0), 0, bytes);
    }
    if (total_of(part) == 0) return;
    grant(request, part);
    add_to(kept_for_head_, part, -1);
  }

  void refuse(const RoomRequest& request, const GpuBytes& lack) {
    if (!request.want.resumes && !lack.empty() &&
        less(lack, situation_.possibly_counted_twice).empty())
      return;
    const auto& [uuid, missing] = lack.empty() ? *request.want.bytes.begin() : *lack.begin();
    const std::int64_t wanted = request.want.bytes.at(uuid);
    const bool is_final =
        left_of(situation_.budget, held_, uuid) < wanted || has_head_ ||
        bytes_on(promised_, uuid) > bytes_on(by_id_.at(request.occupant)->promised, uuid);
    decisions_.push_back({Decision::Kind::refuse,
                          request.occupant,
                          {{uuid, std::max<std::int64_t>(0, wanted - missing)}},
                          0,
                          is_final});
  }

  const Situation& situation_;
  std::map<std::uint64_t, Group> groups_;
  std::map<std::uint64_t, const Occupant*> by_id_;
  GpuBytes held_;
  GpuBytes promised_;
  GpuBytes coming_;
  bool has_head_ = false;
  GpuBytes kept_for_head_;
  std::vector<Decision> decisions_;
};

}  // namespace

std::vector<Decision> decide(const Situation& situation) { return Round(situation).run(); }

std::int64_t ceiling_for(const Situation& situation, std::uint64_t occupant,
                         const std::string& uuid) {
  return Round(situation).ceiling(occupant, uuid);
}

}  // namespace vramp::detail
