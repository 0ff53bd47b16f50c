#include "scheduler/policy.hpp"

#include <algorithm>

#include "scheduler/totals.hpp"

namespace vramp::detail {
namespace {

/// Granted beyond an allocation where there is plenty, so that the next ones need not ask.
constexpr std::int64_t kSlack = std::int64_t{256} << 20U;

class Round {
 public:
  explicit Round(const Situation& situation) : situation_(situation), totals_(situation) {
    std::set<const Group*> waiting;
    for (const RoomRequest* request : queue_in_order()) {
      waiting.insert(&totals_.group_of(request->occupant));
      if (const auto ahead = consider(*request)) waits_.emplace_back(request->occupant, *ahead);
    }
    for (auto& [id, group] : totals_.groups()) {
      if (group.can_evict_now() && group.is_due && !waiting.contains(&group))
        evict({&group}, Decision::Kind::evict_as_idle, 0);
    }
    if (!situation_.has_one_offs) keep_to_the_budget();
    if (situation_.is_settling) return;
    keep_the_reserve({}, nullptr);
    if (!waiting.empty()) return;
    for (const RoomRequest& request : situation_.optional_requests) consider_optional(request);
  }

  [[nodiscard]] const std::vector<Decision>& decisions() const noexcept { return decisions_; }

  /// Each request that has no answer, with the earlier one that it stands behind, or 0.
  [[nodiscard]] const auto& waits() const noexcept { return waits_; }

 private:
  // None may wait in front of one that cannot be evicted meanwhile.
  std::vector<const RoomRequest*> queue_in_order() {
    std::vector<std::pair<std::tuple<bool, bool, std::int32_t>, const RoomRequest*>> ranked;
    ranked.reserve(situation_.queue.size());
    for (const RoomRequest& one : situation_.queue) {
      ranked.push_back(
          {{has_begun(one), one.want.is_urgent, totals_.group_of(one.occupant).priority}, &one});
    }
    std::ranges::stable_sort(ranked, std::greater(), [](const auto& one) { return one.first; });
    std::vector<const RoomRequest*> queue(ranked.size());
    std::ranges::transform(ranked, queue.begin(), [](const auto& one) { return one.second; });
    return queue;
  }

  [[nodiscard]] bool has_begun(const RoomRequest& request) const {
    return totals_.occupant(request.occupant).phase == Phase::returning;
  }

  /// The request that is first in line on any of its GPUs; 0 if there is none.
  [[nodiscard]] std::uint64_t head_before(const Want& want) const {
    for (const auto& [uuid, bytes] : want.bytes) {
      if (const auto head = heads_.find(uuid); bytes > 0 && head != heads_.end())
        return head->second;
    }
    return 0;
  }

  /// It does so on all of its GPUs at once, so two requests never hold one each.
  void stand_in_line(const RoomRequest& request) {
    for (const auto& [uuid, bytes] : request.want.bytes) {
      if (bytes > 0) heads_.try_emplace(uuid, request.occupant);
    }
  }

  /// Nothing if the request gets an answer. Otherwise the request that it stands behind, or 0.
  std::optional<std::uint64_t> consider(const RoomRequest& request) {
    const std::uint64_t ahead = head_before(request.want);
    const std::size_t decided = decisions_.size();
    // An evicted process asks again when it is back.
    if (!totals_.group_of(request.occupant).is_evicted) serve(request, ahead == 0);
    const bool is_answered =
        decisions_.size() > decided && decisions_.back().occupant == request.occupant;
    return is_answered ? std::nullopt : std::optional(ahead);
  }

  void serve(const RoomRequest& request, bool is_first) {
    const Want& want = request.want;
    const Group& group = totals_.group_of(request.occupant);
    const auto beside_head = [&](const std::string& uuid) {
      return -bytes_on(kept_for_heads_, uuid);
    };
    if ((is_first || !want.resumes) && totals_.lack_of(want, beside_head).empty()) {
      if (want.resumes || !keep_the_reserve(want.bytes, &group)) grant_whole(request, is_first);
      return;
    }
    const GpuBytes hopeless = totals_.lack_of(
        want, [&](const std::string& uuid) { return totals_.reclaimable(group, uuid); });
    if (situation_.is_settling) {
      if (hopeless.empty()) stand_in_line(request);
      return;
    }
    // Until it has stalled, what it has just taken is counted twice.
    const bool is_under_way = has_begun(request) && !want.is_stalled;
    if (!hopeless.empty() && !is_under_way) {
      if (!want.resumes || has_begun(request)) refuse(request, hopeless, is_first);
      return;
    }
    const GpuBytes lack_without_busy_groups = totals_.lack_of(want, [&](const std::string& uuid) {
      return totals_.reclaimable(group, uuid) - totals_.held_indefinitely(group, uuid);
    });
    if (!lack_without_busy_groups.empty() && !is_under_way) {
      if (want.patience_ms == 0 || has_begun(request))
        refuse(request, lack_without_busy_groups, is_first);
    } else if (is_first) {
      make_room_for(request, is_under_way);
    } else if (want.patience_ms == 0) {
      refuse(request, totals_.lack_of(want), is_first);
    } else {
      stand_in_line(request);
    }
  }

  /// Busy groups are preempted only if that ends the wait. What the victims free is taken off
  /// `lack`.
  std::vector<Victim> victims_for(const RoomRequest& request, GpuBytes& lack) {
    const Group& asker = totals_.group_of(request.occupant);
    std::vector<Group*> candidates = totals_.idle_groups(&asker);
    GpuBytes lack_with_busy_groups = lack;
    std::vector<Victim> victims = choose_victims(candidates, lack);
    if (lack.empty() || request.want.patience_ms == 0) return victims;
    std::ranges::copy(totals_.busy_groups_that_yield_to(asker), std::back_inserter(candidates));
    std::vector<Victim> with_busy_groups = choose_victims(candidates, lack_with_busy_groups);
    if (!lack_with_busy_groups.empty()) return victims;
    lack.clear();
    return with_busy_groups;
  }

  void make_room_for(const RoomRequest& request, bool is_under_way) {
    const Want& want = request.want;
    GpuBytes lack = less(totals_.lack_of(want), totals_.coming());
    // A victim's context can grow as it leaves. It has more to give, so nobody else goes for that.
    if (less(lack, staying_beside(request)).empty()) lack.clear();
    GpuBytes certain_lack = less(lack, situation_.possibly_counted_twice);
    std::vector<Victim> victims;
    if (!is_under_way) victims = victims_for(request, certain_lack);
    GpuBytes for_reserve = less(totals_.short_of_reserve(want.bytes), totals_.coming());
    for (const Victim& victim : victims) for_reserve = less(for_reserve, victim.freed());
    for (Victim& victim : victims) {
      for_reserve = less(for_reserve, victim.enlarge(for_reserve));
      // A program that is starting allocates many times, and each eviction has a fixed cost.
      if (!want.resumes) victim.enlarge_with_earlier_parts();
      lack = less(lack, victim.freed());
    }
    if (want.patience_ms == 0 && !less(certain_lack, staying_beside(request)).empty()) {
      refuse(request, totals_.lack_of(want), true);
      return;
    }
    stand_in_line(request);
    for (const Victim& victim : victims) {
      evict(victim,
            victim.group->is_idle ? Decision::Kind::evict_for_room : Decision::Kind::preempt,
            request.occupant);
    }
    if (!lack.empty() && !is_under_way) return;
    const bool is_divisible = want.resumes && request.companions.empty();
    const GpuBytes granted = is_divisible ? grant_part(request) : GpuBytes();
    add_to(kept_for_heads_, less(less(want.bytes, granted), totals_.coming()));
  }

  /// What the evictions under way will leave of other groups. It can be had as soon as they end.
  GpuBytes staying_beside(const RoomRequest& request) {
    GpuBytes bytes;
    for (const auto& [id, other] : totals_.groups()) {
      if (&other != &totals_.group_of(request.occupant) && other.is_evictable)
        add_to(bytes, other.staying);
    }
    return bytes;
  }

  void consider_optional(const RoomRequest& request) {
    const auto is_entered = [&](const auto& on) { return totals_.has_arrival(on.first); };
    if (total_of(totals_.coming()) > 0 || std::ranges::any_of(request.want.bytes, is_entered))
      return;
    for (const auto& [uuid, bytes] : request.want.bytes) {
      const std::int64_t room = totals_.room_beside_all_contexts(uuid);
      if (room >= 0 && room < bytes) return;
    }
    for (const auto& entry : totals_.groups()) {
      const Group& group = entry.second;
      const auto lack = totals_.lack_of(request.want, [&](const std::string& uuid) {
        return totals_.reclaimable(group, uuid) - bytes_on(group.absent, uuid);
      });
      if (total_of(group.absent) > 0 && !lack.empty()) return;
    }
    GpuBytes lack = totals_.lack_of(request.want);
    if (lack.empty()) grant(request, request.want.bytes);
    if (situation_.has_one_offs) return;
    const std::vector<Victim> victims = choose_victims(totals_.sleeping_groups(nullptr), lack);
    if (!lack.empty()) return;
    for (const Victim& victim : victims)
      evict(victim, Decision::Kind::evict_for_room, request.occupant);
  }

  void keep_to_the_budget() {
    GpuBytes excess;
    for (const auto& [uuid, budget] : situation_.budget) {
      const std::int64_t bytes = -totals_.left_in_budget(uuid) - bytes_on(totals_.coming(), uuid);
      // A context is counted only once it is there, and may pass the budget by a little.
      if (bytes > budget / 16) excess[uuid] = bytes;
    }
    for (const Victim& victim : choose_victims(totals_.idle_groups(nullptr), excess))
      evict(victim, Decision::Kind::evict_for_budget, 0);
  }

  /// Evicts from sleepers if less than half of the reserve would be left once `taken` has gone, so
  /// it seldom does. Returns whether that much is missing, and is on its way.
  bool keep_the_reserve(const GpuBytes& taken, const Group* asker) {
    GpuBytes missing = less(totals_.short_of_reserve(taken), situation_.possibly_counted_twice);
    std::erase_if(missing, [&](const auto& on) {
      return on.second <= situation_.reserve / 2 ||
             (taken.empty() ? totals_.has_arrival(on.first) : !taken.contains(on.first));
    });
    if (missing.empty()) return false;
    const std::vector<Group*> sleepers = totals_.sleeping_groups(asker);
    // Even a context that does not make up the lack is better off the GPU.
    GpuBytes all;
    for (const Group* group : sleepers) add_to(all, group->freed_by_eviction);
    GpuBytes lack = less(missing, totals_.coming());
    lack = less(lack, less(lack, all));
    for (const Victim& victim : choose_victims(sleepers, lack))
      evict(victim, Decision::Kind::evict_for_reserve, 0);
    return less(missing, totals_.coming()) != missing;
  }

  void evict(const Victim& victim, Decision::Kind kind, std::uint64_t for_whom) {
    GpuBytes rest = victim.freed();
    for (const Occupant* member : victim.group->present) {
      Decision& decision =
          decisions_.emplace_back(Decision{kind, member->id, member->freed_by_eviction, for_whom});
      if (!victim.part) continue;
      const GpuBytes divisible = member->divisible.value_or(GpuBytes());
      decision.may_stay = less(divisible, rest);
      decision.bytes = less(divisible, *decision.may_stay);
      rest = less(rest, decision.bytes);
    }
    totals_.note_eviction(victim);
  }

  void grant(const RoomRequest& request, const GpuBytes& bytes) {
    totals_.note_grant(totals_.group_of(request.occupant), bytes);
    decisions_.push_back({Decision::Kind::grant, request.occupant, bytes});
  }

  void grant_whole(const RoomRequest& request, bool is_first) {
    GpuBytes bytes = request.want.bytes;
    for (auto& [uuid, count] : bytes) {
      if (!request.want.resumes && is_first && totals_.available(uuid, 0) - count >= 8 * kSlack)
        count += kSlack;
    }
    grant(request, bytes);
  }

  /// The rest is on its way, so it can fill the first pieces meanwhile. Returns what it granted.
  GpuBytes grant_part(const RoomRequest& request) {
    GpuBytes part;
    for (const auto& [uuid, bytes] : request.want.bytes) {
      const std::int64_t first = bytes_on(request.want.minimum_to_start, uuid);
      if (first > 0 && totals_.available(uuid, bytes_on(request.want.margin, uuid)) < first)
        return {};
      part[uuid] = std::clamp<std::int64_t>(totals_.available(uuid, 0), 0, bytes);
    }
    if (total_of(part) > 0) grant(request, part);
    return part;
  }

  void refuse(const RoomRequest& request, const GpuBytes& lack, bool is_first) {
    if (!request.want.resumes && !lack.empty() &&
        less(lack, situation_.possibly_counted_twice).empty())
      return;
    const auto& [uuid, missing] = lack.empty() ? *request.want.bytes.begin() : *lack.begin();
    const std::int64_t wanted = request.want.bytes.at(uuid);
    const bool is_final = totals_.left_in_budget(uuid) < wanted || !is_first ||
                          bytes_on(totals_.promised(), uuid) >
                              bytes_on(totals_.occupant(request.occupant).promised, uuid);
    decisions_.push_back({Decision::Kind::refuse,
                          request.occupant,
                          {{uuid, std::max<std::int64_t>(0, wanted - missing)}},
                          0,
                          is_final});
  }

  const Situation& situation_;
  Totals totals_;
  std::map<std::string, std::uint64_t> heads_;  // By GPU.
  GpuBytes kept_for_heads_;
  std::vector<Decision> decisions_;
  std::vector<std::pair<std::uint64_t, std::uint64_t>> waits_;
};

Wait::Reason why_it_stays(const Occupant& holder, const Group& group, const Group& asker) {
  if (!group.is_evictable) return Wait::Reason::never_evicted;
  if (holder.phase == Phase::leaving || (group.can_evict_now() && !group.is_protected_from(&asker)))
    return Wait::Reason::leaving;
  if (group.priority > asker.priority) return Wait::Reason::higher_priority;
  return group.is_newly_woken || group.is_moving ? Wait::Reason::just_woken : Wait::Reason::busy;
}

}  // namespace

std::vector<Decision> decide(const Situation& situation) { return Round(situation).decisions(); }

std::vector<Wait> explain_waits(const Situation& situation) {
  const Round round(situation);
  Totals totals(situation);
  std::vector<Wait> waits;
  for (const auto& [id, ahead] : round.waits()) {
    Wait& wait = waits.emplace_back(Wait{id, ahead});
    if (ahead != 0) continue;
    const Want& want = std::ranges::find(situation.queue, id, &RoomRequest::occupant)->want;
    const bool is_hopeless =
        !totals
             .lack_of(want,
                      [&, asker = id](const std::string& uuid) {
                        return totals.reclaimable(totals.group_of(asker), uuid);
                      })
             .empty();
    // It names the largest holder among those that decide the matter.
    std::pair<bool, std::int64_t> best{false, 0};
    wait.reason = Wait::Reason::no_room;
    for (const Occupant& one : situation.occupants) {
      const std::int64_t bytes = total_of(less(one.held, less(one.held, want.bytes)));
      const Wait::Reason reason = why_it_stays(one, totals.group_of(one.id), totals.group_of(id));
      const std::pair rank(reason != Wait::Reason::leaving, bytes);
      if (one.group == totals.occupant(id).group || bytes == 0 || rank <= best ||
          is_hopeless != (reason == Wait::Reason::never_evicted))
        continue;
      best = rank;
      wait = {id, one.id, reason};
    }
  }
  return waits;
}

std::int64_t ceiling_for(const Situation& situation, std::uint64_t occupant,
                         const std::string& uuid) {
  return Totals(situation).ceiling(occupant, uuid);
}

}  // namespace vramp::detail
