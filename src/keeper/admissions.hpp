#pragma once

#include "device/gpu_usage.hpp"
#include "keeper/bundle_evictions.hpp"
#include "keeper/process_evictions.hpp"
#include "keeper/sessions.hpp"
#include "protocol/budget.hpp"

namespace vramp::detail {

/// Tells the policy what the tenants, the catalog and NVML say, and carries out and logs what it
/// decides.
class Admissions {
 public:
  /// How often it has to be served while needs_timer().
  static constexpr std::chrono::milliseconds kTick{20};

  Admissions(const KeeperDirectory& directory, Catalog& catalog, Sessions& sessions);

  /// Whether the tenants' reports show all that they did before `moment`. If not, those that are
  /// behind are asked to report. One that is `excused` counts as having done so.
  [[nodiscard]] bool request_fresh_reports(Deadline::Clock::time_point moment,
                                           std::uint64_t excused = 0);

  void answer(Session& session, const TenantReport& report);
  void answer(Session& session, const AskHeadroom& question);
  void answer(Session& session, const AskPlace& question);
  void answer(Session& session, const AskOverview& question);

  void serve();

  /// Notes that the session has closed.
  void forget(Session& session);

  /// Whether time alone may change what it decides.
  [[nodiscard]] bool needs_timer() const;

 private:
  using Time = Deadline::Clock::time_point;

  [[nodiscard]] std::vector<Session*> tenants() const;
  [[nodiscard]] Session* tenant(std::uint64_t id) const;
  [[nodiscard]] std::string name_of(std::uint64_t occupant) const;
  [[nodiscard]] GpuBytes leased_by(pid_t pid) const;
  Situation situation(std::span<const GpuUsage> usage);
  void decide_and_act();
  [[nodiscard]] bool needs_gpu_usage() const;
  std::vector<GpuUsage> gpu_usage();
  const Budget& budget();

  [[nodiscard]] bool has_fresh_reports_for(std::span<const Decision> decisions);
  void wake_group_of(const TenancyRecord& caller);
  void draw_on_reservation(Session& asker);
  void grant(Session& session, const GpuBytes& bytes);
  void grant_jointly(const RoomRequest& request);
  void refuse(Session& session, const Decision& decision);

  /// Returns whether the occupant is a process, which is left for its group's eviction.
  bool evict(const Decision& decision);
  void advance_evictions();

  const KeeperDirectory& directory_;
  Catalog& catalog_;
  Sessions& sessions_;
  BundleEvictions bundle_evictions_;
  ProcessEvictions process_evictions_;
  std::vector<Session*> tenants_;
  Time next_decision_;
  Time next_reserve_check_;
  Budget budget_;
  Time started_ = Deadline::Clock::now();
  Time pause_end_;                   // While the last keeper's tenants report.
  Time settling_end_;                // While a dead tenant's memory comes free.
  std::optional<Time> doubt_since_;  // While a refusal or an eviction waits for fresh reports.
  std::string last_trouble_;
  Overview counts_;
};

}  // namespace vramp::detail
