#pragma once

#include <deque>

#include "scheduler/policy.hpp"
#include "vramp/deadline.hpp"

namespace vramp::detail {

/// Throws Error if a sum over such reports could overflow.
void require_plausible(const TenantReport& report);

/// What the keeper knows of one tenant: its last report, and what has been sent to it since.
struct TenancyRecord {
  using Time = Deadline::Clock::time_point;

  /// Returns whether it has a new want.
  bool update(TenantReport newer, Time now);
  void note_grant(const Grant& grant);

  /// Whether a requested report is still waited for. One that has been silent for a while
  /// may be stopped, and its last report has to do.
  [[nodiscard]] bool is_awaited(Time now) const;
  /// Whether its report may lack what it did before `moment`, and a newer one can be had.
  [[nodiscard]] bool is_behind(Time moment, Time now) const;
  [[nodiscard]] bool owes_a_report() const {
    return report_requests_sent > report.report_requests_seen;
  }

  [[nodiscard]] bool has_unanswered_order() const {
    return last_order != 0 && last_order != report.last_order.serial;
  }

  /// Whether it has owed that for so long that it may be stopped.
  [[nodiscard]] bool is_silent(Time now) const;

  /// What is left of its want, if anything.
  [[nodiscard]] std::optional<Want> open_want(Time now) const;

  /// These count the grants and orders that its report does not show yet.
  [[nodiscard]] GpuBytes promised() const;
  [[nodiscard]] Phase phase(Time now) const;

  /// Its contexts, and what else only the driver sees. `by_driver` is what NVML shows of its
  /// process, and `leased` what the keeper has given that to map.
  GpuBytes measure_unmanaged(const GpuBytes& by_driver, const GpuBytes& leased, Time now);

  /// The group is left to the caller.
  [[nodiscard]] Occupant as_occupant(GpuBytes unmanaged, Time now) const;

  [[nodiscard]] std::int64_t host_bytes(Time now) const;
  [[nodiscard]] std::string state(Time now) const;

  TenantReport report;
  Time reported_at;
  GpuBytes last_unmanaged;

  std::deque<Grant> unseen_grants;
  std::uint64_t grants_sent = 0;
  Time granted_at;
  std::uint64_t last_order = 0;  ///< The serial of the last Eviction that it was sent.
  Time ordered_at;
  Step ordered_step = Step::status;
  bool is_preempted = false;         ///< In its last eviction.
  std::optional<GpuBytes> may_stay;  ///< Of its own memory, if its last eviction was of a part.
  std::uint64_t report_requests_sent = 0;
  Time report_requested_at;
  Time complete_until;  ///< When the last request for a report that it has answered was sent.
  Time busy_since;
  std::uint64_t last_answered = 0;  ///< A want's serial.

  Time wanting_since;
  Time place_in_queue;
  std::optional<Time> waking_since;  ///< Its first request to resume, until it runs.
  bool is_asked_to_wake = false;
  bool was_displaced = false;  ///< An eviction has interrupted its wait for a resume.

  std::int64_t expected_on_host = 0;  ///< Until it reports that.
  Time expected_until;
};

}  // namespace vramp::detail
