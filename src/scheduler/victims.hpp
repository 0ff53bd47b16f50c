#pragma once

#include <span>
#include <vector>

#include "scheduler/policy.hpp"

// Which groups give up how much. All of it is pure.

namespace vramp::detail {

/// What remains of `lack` on each GPU once `gain` has come.
GpuBytes less(GpuBytes lack, const GpuBytes& gain);

/// Occupants that are evicted together.
struct Group {
  std::vector<const Occupant*> present;  ///< Those that an eviction could take something from.
  bool is_evictable = true;
  bool is_bundle = false;
  bool is_idle = true;
  bool is_due = true;
  bool is_newly_woken = false;  ///< It is still protected from its equals; see kLeastRunMs.
  bool is_evicted = false;
  bool is_long_busy = false;
  bool is_asleep = true;
  bool is_divisible = true;
  bool is_moving = false;  ///< A member is leaving or returning, or has just been granted room.
  bool is_preemptible = true;
  bool goes_before_contexts = false;  ///< It is evicted if that alone lets all contexts stay.
  std::int32_t priority = INT32_MIN;  ///< The highest.
  std::int64_t slice_ms = 0;          ///< The longest, or never.
  std::int64_t running_ms = INT64_MAX;
  std::int64_t idle_ms = INT64_MAX;
  GpuBytes freed_by_eviction;  ///< Without members that are leaving already.
  GpuBytes divisible;          ///< Of that.
  GpuBytes staying;            ///< What those members keep.
  GpuBytes absent;
  GpuBytes contexts;  ///< Those of its members, on the GPUs or not.

  void add(const Occupant& member);

  [[nodiscard]] bool can_evict_now() const { return is_evictable && is_idle && !present.empty(); }

  /// Whether it is too soon to evict it for `asker`; see kLeastRunMs. Null counts as an equal.
  [[nodiscard]] bool is_protected_from(const Group* asker) const;

  /// Whether it is preempted for `asker` sooner or later, if it stays busy.
  [[nodiscard]] bool will_yield_to(const Group& asker) const;
  [[nodiscard]] bool yields_now_to(const Group& asker) const;
};

struct Victim {
  Group* group = nullptr;
  std::optional<GpuBytes> part{};  ///< Nothing if the group goes whole, with its contexts.

  [[nodiscard]] const GpuBytes& freed() const { return part ? *part : group->freed_by_eviction; }

  /// Adds up to `more` to its part, and returns how much that was.
  GpuBytes enlarge(const GpuBytes& more);

  /// Makes the part at least a quarter of what the group has given before.
  void enlarge_with_earlier_parts();
};

/// Takes memory from `candidates` in their order, and only as much as is lacking. It takes contexts
/// too only if that makes up the rest, since those are slow to leave and to come back. What the
/// victims free is taken off `lack`.
std::vector<Victim> choose_victims(std::span<Group* const> candidates, GpuBytes& lack);

}  // namespace vramp::detail
