#pragma once

#include <optional>

#include "protocol/tenancy.hpp"

// Who gets room on the GPUs, and who gives it up. All of it is pure.

namespace vramp::detail {

/// An occupant is not evicted for an equal until it has run for this long, nor for a lower priority
/// until it has been idle for this long. A higher priority does not wait.
inline constexpr std::int64_t kLeastRunMs = 1000;

/// One that has been idle for this long has finished its work, so an equal waits no longer.
inline constexpr std::int64_t kFinishedIdleMs = 250;

/// Nobody is kept waiting behind a request that needs one which has been busy for this long.
inline constexpr std::int64_t kLongBusyMs = 10'000;

/// A process, a reservation, or memory that the keeper holds.
struct Occupant {
  std::uint64_t id = 0;
  std::uint64_t group = 0;  ///< A group is evicted as one, and only if all of it may be.
  bool is_evictable = false;
  bool is_bundle = false;
  Phase phase = Phase::running;
  std::int64_t idle_ms = kNever;
  std::int64_t idle_limit_ms = kNever;
  std::int64_t running_ms = 0;
  GpuBytes held{};  ///< With what it was promised.
  GpuBytes promised{};
  GpuBytes freed_by_eviction{};
  GpuBytes absent{};
  std::int64_t busy_ms = 0;

  /// How much of `freed_by_eviction` it can give in any part while its context stays. Nothing if it
  /// goes only as a whole. One that is away and has this is partly parked, and can give more.
  std::optional<GpuBytes> divisible{};

  /// While it is leaving: how much of `freed_by_eviction` that eviction leaves on the GPUs.
  GpuBytes staying{};

  std::int32_t priority = 0;
  bool is_preemptible = false;  ///< It can be evicted while it is busy.

  /// How long it may run while an equal waits; never for no limit.
  std::int64_t slice_ms = kNever;
  std::int64_t swap_ms = 0;  ///< How long it last took to leave and to return.

  bool is_optional = false;  ///< It is the worker, whose request was optional.
  GpuBytes context{};        ///< What only a checkpoint frees, whether or not it is there now.
};

struct RoomRequest {
  std::uint64_t occupant = 0;
  Want want{};  ///< Its patience is what is left.

  /// Other members of its group that are waiting to resume, and whose wants are part of this one.
  /// Such a request is granted only as a whole.
  std::vector<std::uint64_t> companions{};
};

struct Situation {
  GpuBytes free;  ///< A GPU that is missing has no limit, here or in the next.
  GpuBytes budget;
  std::vector<Occupant> occupants;
  std::vector<RoomRequest> queue;  ///< The oldest first.

  /// Memory is about to come free, so nobody is refused or evicted for the lack of it.
  bool is_settling = false;

  /// The room of a load or a command may be counted twice for now. Nobody is evicted for the budget
  /// or for an optional request meanwhile.
  bool has_one_offs = false;

  /// Promised to one-off claims, which may have taken it by now. Nobody is refused or evicted
  /// for that part of a lack; the request waits for those claims to end.
  GpuBytes possibly_counted_twice{};

  /// The driver allocates without asking, so what sleepers leave on a GPU must leave this much
  /// free.
  std::int64_t reserve = 0;

  /// Requests that can go unmet, as the worker's can. One is granted only while nobody else waits
  /// or moves, at the cost of sleepers alone, and if every process would still fit beside it.
  /// Nor is it granted if all contexts can stay on the GPU only without it: a checkpoint and a
  /// restore at each turn take longer than the worker saves. Only a budget makes that matter,
  /// since `reserve` is larger than the worker.
  std::vector<RoomRequest> optional_requests{};
};

struct Decision {
  enum class Kind {
    grant,
    refuse,
    evict_for_room,
    evict_for_budget,
    evict_for_reserve,
    evict_as_idle,
    preempt
  };

  Kind kind = Kind::grant;
  std::uint64_t occupant = 0;
  GpuBytes bytes{};  ///< Granted or freed; for a refusal, the most that one GPU could give.
  std::uint64_t for_whom = 0;  ///< Of an eviction for room, or a preemption.
  bool is_final = false;       ///< See Refusal.

  /// Of an eviction in part: how much of its divisible memory the occupant may keep. All members of
  /// a group have this, or none.
  std::optional<GpuBytes> may_stay{};
};

/// On each GPU, the oldest request of the highest priority that can be met has all the room that
/// comes free, except that an allocation which fits may pass it. One that cannot be met is refused,
/// or, as a resume, is passed over.
std::vector<Decision> decide(const Situation& situation);

struct Wait {
  enum class Reason {
    earlier_request,
    busy,
    just_woken,
    higher_priority,
    leaving,
    never_evicted,
    no_room
  };

  std::uint64_t occupant = 0;
  std::uint64_t for_whom = 0;  ///< 0 if the reason is no_room.
  Reason reason = Reason::earlier_request;
};

/// For each request that decide() leaves unanswered.
std::vector<Wait> explain_waits(const Situation& situation);

/// What `occupant` could have on that GPU, with its own: whatever could be reclaimed counts, and
/// those that are away without being reclaimable count as if they were there.
std::int64_t ceiling_for(const Situation& situation, std::uint64_t occupant,
                         const std::string& uuid);

}  // namespace vramp::detail
