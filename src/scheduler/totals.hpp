#pragma once

#include <set>

#include "scheduler/victims.hpp"

namespace vramp::detail {

/// The sums over a Situation, kept up to date as one round grants and evicts. Pure. The situation
/// must outlast it.
class Totals {
 public:
  explicit Totals(const Situation& situation);

  [[nodiscard]] const Occupant& occupant(std::uint64_t id) const { return *by_id_.at(id); }
  [[nodiscard]] Group& group_of(std::uint64_t id) { return groups_.at(occupant(id).group); }
  [[nodiscard]] std::map<std::uint64_t, Group>& groups() noexcept { return groups_; }

  [[nodiscard]] const GpuBytes& held() const noexcept { return held_; }
  [[nodiscard]] const GpuBytes& promised() const noexcept { return promised_; }

  /// What evictions are about to free.
  [[nodiscard]] const GpuBytes& coming() const noexcept { return coming_; }

  /// Whether a process is returning to that GPU. What it has just taken is counted twice.
  [[nodiscard]] bool has_arrival(const std::string& uuid) const { return arrivals_.contains(uuid); }

  [[nodiscard]] std::int64_t left_in_budget(const std::string& uuid) const;
  [[nodiscard]] std::int64_t available(const std::string& uuid, std::int64_t margin) const;

  /// What all evictions but that of `asker` could free, now or later.
  [[nodiscard]] std::int64_t reclaimable(const Group& asker, const std::string& uuid) const;

  /// The part of that which `asker` may have to wait for without limit. Its holders will not be
  /// preempted for `asker`. Either they have long been busy, or they are in use at a higher
  /// priority.
  [[nodiscard]] std::int64_t held_indefinitely(const Group& asker, const std::string& uuid) const;

  /// What would be left if the largest group ran, all others kept only their contexts, and nothing
  /// optional were there. It is negative if those do not fit.
  [[nodiscard]] std::int64_t room_beside_all_contexts(const std::string& uuid) const;

  /// See ceiling_for().
  [[nodiscard]] std::int64_t ceiling(std::uint64_t id, const std::string& uuid) const;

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

  [[nodiscard]] GpuBytes lack_of(const Want& want) const {
    return lack_of(want, [](const std::string& /*uuid*/) { return 0; });
  }

  /// How far each GPU's free memory would fall short of the reserve once `taken` has gone from it.
  [[nodiscard]] GpuBytes short_of_reserve(const GpuBytes& taken) const;

  /// These three give groups other than `asker`, which may be null, in the order in which they go.
  std::vector<Group*> idle_groups(const Group* asker);
  std::vector<Group*> sleeping_groups(const Group* asker);
  std::vector<Group*> busy_groups_that_yield_to(const Group& asker);

  void note_grant(Group& group, const GpuBytes& bytes);
  void note_eviction(const Victim& victim);

 private:
  const Situation& situation_;
  std::map<std::uint64_t, Group> groups_;
  std::map<std::uint64_t, const Occupant*> by_id_;
  std::vector<Group*> present_;  // Most groups of a crowded machine are wholly off the GPUs.
  std::set<std::string> arrivals_;
  GpuBytes held_;
  GpuBytes promised_;
  GpuBytes coming_;
  GpuBytes evictable_;  // With what is coming.
};

}  // namespace vramp::detail
