#include "keeper/tenancy_record.hpp"

#include <algorithm>

#include "scheduler/victims.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

std::int64_t milliseconds_between(TenancyRecord::Time start, TenancyRecord::Time end) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(end - start).count();
}

bool is_running(const TenantReport& report) {
  return report.role == Role::process && report.phase == Phase::running;
}

}  // namespace

void require_plausible(const TenantReport& report) {
  const auto is_size = [](std::int64_t number) {
    return number >= kNever && number <= kLargestSize;
  };
  bool plausible = report.id != 0 && report.name.size() <= 1024 &&
                   report.savings.why_copied.size() <= 1024 &&
                   (report.want.serial == 0 || !report.want.bytes.empty());
  for (const GpuBytes* all :
       {&report.own, &report.context, &report.shared, &report.promised, &report.absent,
        &report.absent_context, &report.handed, &report.prefilled, &report.want.bytes,
        &report.want.minimum_to_start, &report.want.margin}) {
    plausible = plausible && all->size() <= 64 && std::ranges::all_of(*all, [&](const auto& on) {
                  return is_size(on.second) && on.first.size() <= 64;
                });
  }
  for (const std::int64_t number : {report.idle_limit_ms, report.idle_ms, report.running_ms,
                                    report.host_bytes, report.disk_bytes, report.want.patience_ms,
                                    report.slice_ms, report.swap_ms, report.drain_ms})
    plausible = plausible && is_size(number);
  if (!plausible) throw Error(Errc::keeper_failure, "keeper", "the report is malformed");
}

bool TenancyRecord::update(TenantReport newer, Time now) {
  const bool wants_anew = newer.want.serial != 0 && newer.want.serial != report.want.serial;
  if (wants_anew) wanting_since = now;
  if (wants_anew && newer.want.resumes && !waking_since) waking_since = now;
  if (report.id == 0 || report.idle_ms != kNever || report.phase != Phase::running)
    busy_since = now;
  // What it allocates just after a resume keeps that place, or it could be evicted again and again
  // while it waits.
  const bool keeps_place =
      is_asked_to_wake || was_displaced ||
      (!newer.want.resumes && newer.running_ms < kLeastRunMs && place_in_queue != Time());
  if (wants_anew && !keeps_place) place_in_queue = now;
  if (wants_anew || newer.phase != Phase::away) is_asked_to_wake = false;
  if (wants_anew || newer.phase == Phase::running) was_displaced = false;
  if (newer.host_bytes != report.host_bytes) expected_on_host = 0;
  while (!unseen_grants.empty() && grants_sent - unseen_grants.size() < newer.grants_seen)
    unseen_grants.pop_front();
  report = std::move(newer);
  reported_at = now;
  if (!owes_a_report()) complete_until = report_requested_at;
  return wants_anew;
}

bool TenancyRecord::is_awaited(Time now) const {
  constexpr std::int64_t kPatienceMs = 1000;
  return is_running(report) && owes_a_report() &&
         milliseconds_between(report_requested_at, now) <= kPatienceMs;
}

bool TenancyRecord::is_behind(Time moment, Time now) const {
  return complete_until < moment && (owes_a_report() ? is_awaited(now) : is_running(report));
}

// Saving may write a whole GPU's memory to a slow disk, and a busy process's kernels may be long.
// Beginning to save, and any other step, takes moments.
bool TenancyRecord::is_silent(Time now) const {
  using namespace std::chrono_literals;
  const bool saves = ordered_step == Step::save_and_evacuate || ordered_step == Step::park_part;
  std::chrono::milliseconds patience = saves && report.phase == Phase::leaving ? 600s : 2s;
  if (is_preempted && ordered_step == Step::drain) patience += report.drain_ms * 1ms;
  return has_unanswered_order() && milliseconds_between(ordered_at, now) > patience.count();
}

void TenancyRecord::note_grant(const Grant& grant) {
  ++grants_sent;
  unseen_grants.push_back(grant);
  const auto left = open_want(reported_at);
  if (left && std::ranges::all_of(left->bytes, [](const auto& on) { return on.second <= 0; }))
    last_answered = grant.serial;
}

std::optional<Want> TenancyRecord::open_want(Time now) const {
  Want want = report.want;
  // A thread that cannot wait is inside the gate, so a preemption's drain waits for its answer.
  if (want.serial <= last_answered ||
      (has_unanswered_order() && (!is_preempted || want.patience_ms != 0)))
    return std::nullopt;
  for (const Grant& grant : unseen_grants) {
    if (grant.serial != want.serial) continue;
    add_to(want.bytes, grant.bytes, -1);
    want.minimum_to_start.clear();
    want.margin.clear();
    want.is_stalled = false;
  }
  for (auto& [uuid, bytes] : want.bytes) bytes = std::max<std::int64_t>(bytes, 0);
  if (want.patience_ms != kNever)
    want.patience_ms =
        std::max<std::int64_t>(0, want.patience_ms - milliseconds_between(wanting_since, now));
  return want;
}

GpuBytes TenancyRecord::promised() const {
  GpuBytes bytes = report.promised;
  for (const Grant& grant : unseen_grants) add_to(bytes, grant.bytes);
  return bytes;
}

Phase TenancyRecord::phase(Time now) const {
  if (has_unanswered_order()) return is_silent(now) ? Phase::running : Phase::leaving;
  return report.phase == Phase::away && !unseen_grants.empty() ? Phase::returning : report.phase;
}

// The driver may count what is shared, and may leave out what was handed over. It is also ahead of
// the reports by an unknown part of what was promised or leased. The last measurement settles that
// doubt, or a grant that is not taken yet would hide a context of its size.
GpuBytes TenancyRecord::measure_unmanaged(const GpuBytes& by_driver, const GpuBytes& leased,
                                          Time now) {
  const Phase present = phase(now);
  const GpuBytes not_taken_yet = promised();
  GpuBytes unmanaged;
  for (const auto& [uuid, bytes] : report.role == Role::process ? by_driver : GpuBytes()) {
    std::int64_t rest = bytes - bytes_on(report.own, uuid);
    if (rest < 0) rest += bytes_on(report.handed, uuid);
    const std::int64_t shared = bytes_on(report.shared, uuid);
    std::int64_t most = rest >= shared ? rest - shared : rest;
    if (present != Phase::away && bytes_on(leased, uuid) > shared)
      most = rest - bytes_on(leased, uuid);
    unmanaged[uuid] = std::max({present == Phase::returning ? bytes_on(report.context, uuid) : 0,
                                most - bytes_on(not_taken_yet, uuid),
                                std::min(most, bytes_on(last_unmanaged, uuid))});
  }
  return last_unmanaged = unmanaged;
}

Occupant TenancyRecord::as_occupant(GpuBytes unmanaged, Time now) const {
  const std::int64_t since = milliseconds_between(reported_at, now);
  Occupant occupant{.id = report.id,
                    .is_evictable = report.idle_limit_ms != kNever && report.obstacle.empty(),
                    .phase = phase(now),
                    .idle_ms = report.idle_ms == kNever || !unseen_grants.empty()
                                   ? kNever
                                   : report.idle_ms + since,
                    .idle_limit_ms = report.idle_limit_ms,
                    .running_ms = report.running_ms + since,
                    .held = report.own,
                    .promised = promised(),
                    .absent = report.absent,
                    .priority = report.priority,
                    .is_preemptible = report.is_preemptible,
                    .slice_ms = report.slice_ms,
                    .swap_ms = report.swap_ms};
  if (report.phase == Phase::running && report.idle_ms == kNever)
    occupant.busy_ms = milliseconds_between(busy_since, now);
  if (has_unanswered_order()) occupant.is_evictable = !is_silent(now);
  add_to(occupant.held, occupant.promised);
  occupant.freed_by_eviction = occupant.held;
  // The worker goes like a sleeper that has only its context left, and as the last of those.
  if (report.role == Role::worker && grants_sent > 0 && !is_silent(now)) {
    occupant.is_evictable = occupant.is_optional = true;
    occupant.phase = has_unanswered_order() ? Phase::leaving : Phase::away;
    occupant.idle_ms = 0;
    occupant.running_ms = kLeastRunMs;
    occupant.divisible.emplace();
    return occupant;
  }

  unmanaged.insert(report.context.begin(), report.context.end());  // Where NVML shows nothing.
  add_to(occupant.held, unmanaged);
  occupant.promised = less(occupant.promised, report.prefilled);  // It is no longer free.
  if (!report.keeps_context) {
    occupant.freed_by_eviction = occupant.held;
    occupant.context = total_of(report.absent_context) > 0 ? report.absent_context : unmanaged;
  }
  // A context of unknown size must not stay, since nobody would think of evicting it.
  const bool may_keep_context =
      total_of(unmanaged) > 0 || report.keeps_context || report.phase != Phase::running;
  if (report.can_park_part && may_keep_context) occupant.divisible = report.own;
  if (may_stay && occupant.phase == Phase::leaving) {
    occupant.staying = occupant.freed_by_eviction;
    for (const auto& [uuid, bytes] : report.own)
      occupant.staying[uuid] -= std::max<std::int64_t>(0, bytes - bytes_on(*may_stay, uuid));
  }
  return occupant;
}

std::int64_t TenancyRecord::host_bytes(Time now) const {
  return std::max(report.host_bytes, now < expected_until ? expected_on_host : 0);
}

std::string TenancyRecord::state(Time now) const {
  if (report.phase == Phase::leaving) return "suspending";
  if (report.phase == Phase::returning) return "resuming";
  if (open_want(now)) return "waiting";
  if (report.phase == Phase::away) return report.awaits_command ? "suspended" : "asleep";
  if (report.role == Role::worker) return "running";
  if (report.role != Role::process) return "reserved";
  return report.idle_ms != kNever ? "idle" : "running";
}

}  // namespace vramp::detail
