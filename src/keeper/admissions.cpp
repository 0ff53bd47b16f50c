#include "keeper/admissions.hpp"

#include <algorithm>
#include <set>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "keeper/groups.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

/// A one-off claim that takes longer may be stopped, so nobody waits for it any more.
constexpr std::chrono::seconds kLongestOneOff = 30s;

/// See Situation::reserve. It holds a new context, or the kernels and graphs of a large engine.
constexpr std::int64_t kDriversReserve = std::int64_t{1} << 30U;

bool is_partly_parked(const TenantReport& report) {
  return report.phase == Phase::away && report.can_park_part;
}

Deadline::Clock::time_point time_now() { return Deadline::Clock::now(); }

std::int64_t milliseconds_since(Deadline::Clock::time_point start) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(time_now() - start).count();
}

std::string shown_bytes(const GpuBytes& bytes) {
  return human_bytes(static_cast<std::uint64_t>(total_of(bytes)));
}

const char* counter_of(Decision::Kind kind) {
  if (kind == Decision::Kind::preempt) return "preempt";
  return kind == Decision::Kind::evict_as_idle ? "suspend_idle" : "suspend_for_room";
}

}  // namespace

Admissions::Admissions(const KeeperDirectory& directory, Catalog& catalog, Sessions& sessions)
    : directory_(directory),
      catalog_(catalog),
      sessions_(sessions),
      bundle_evictions_(catalog, sessions.waker()) {}

std::vector<Session*> Admissions::tenants() const {
  std::vector<Session*> all;
  std::ranges::copy_if(tenants_, std::back_inserter(all), &Session::is_open);
  return all;
}

Session* Admissions::tenant(std::uint64_t id) const {
  const auto found = std::ranges::find_if(tenants_, [&](const Session* one) {
    return one->is_open() && one->tenancy->report.id == id;
  });
  return found != tenants_.end() ? *found : nullptr;
}

std::string Admissions::name_of(std::uint64_t occupant) const {
  const Session* session = tenant(occupant);
  if (session == nullptr) return "one that has gone";
  return text("{} ({})", quote(session->tenancy->report.name), session->pid);
}

GpuBytes Admissions::leased_by(pid_t pid) const {
  GpuBytes bytes;
  std::set<const Storage*> seen{nullptr};
  for (const Session* session : sessions_.of_process(pid)) {
    if (seen.insert(session->used_storage).second)
      add_to(bytes, session->used_storage->gpu_bytes());
  }
  return bytes;
}

std::vector<GpuUsage> Admissions::gpu_usage() {
  try {
    return read_gpu_usage();
  } catch (const Error& error) {
    if (std::exchange(last_trouble_, error.what()) != error.what()) log(error.what());
    return {};
  }
}

const Budget& Admissions::budget() {
  try {
    budget_ = Budget::read(directory_);
  } catch (const Error& error) {
    if (std::exchange(last_trouble_, error.what()) != error.what())
      log(text("the budget stays as it was: {}", error.what()));
  }
  return budget_;
}

Situation Admissions::situation(std::span<const GpuUsage> usage) {
  const Time now = time_now();
  Situation found{{}, budget().gpus, {}, {}, now < settling_end_};
  found.reserve = kDriversReserve;
  for (const GpuUsage& gpu : usage)
    found.free[gpu.uuid] = static_cast<std::int64_t>(gpu.memory.free);
  const auto groups = groups_by_tenant(tenants(), catalog_);
  std::vector<Session*> all = tenants();
  std::ranges::stable_sort(all, {},
                           [](const Session* one) { return one->tenancy->place_in_queue; });
  for (const Session* session : all) {
    TenancyRecord& tenancy = *session->tenancy;
    GpuBytes by_driver;
    for (const GpuUsage& gpu : usage) {
      if (gpu.bytes_by_process.contains(session->pid))
        by_driver[gpu.uuid] = static_cast<std::int64_t>(gpu.bytes_by_process.at(session->pid));
    }
    const GpuBytes leased = by_driver.empty() ? GpuBytes() : leased_by(session->pid);
    Occupant& occupant = found.occupants.emplace_back(tenancy.as_occupant(
        usage.empty() ? GpuBytes() : tenancy.measure_unmanaged(by_driver, leased, now), now));
    occupant.group = groups.at(occupant.id);
    if (auto want = tenancy.open_want(now))
      (tenancy.report.role == Role::worker ? found.optional_requests : found.queue)
          .push_back({occupant.id, std::move(*want)});
    found.has_one_offs = found.has_one_offs || tenancy.report.role == Role::one_off;
    if (tenancy.report.role == Role::one_off && now < tenancy.granted_at + kLongestOneOff)
      add_to(found.possibly_counted_twice, occupant.promised);
    if (tenancy.report.role != Role::reservation) continue;
    // It goes only with its tree's processes, and they say whether that is idle.
    occupant.idle_ms = kLargestSize;
    occupant.busy_ms = occupant.slice_ms = 0;
    if (std::ranges::count_if(groups,
                              [&](const auto& one) { return one.second == occupant.group; }) == 1)
      occupant.is_evictable = false;
  }
  for (const std::vector<Session*>& members : joint_resumes(all, groups))
    join_requests(found.queue, members, now);
  bundle_evictions_.add_occupants(found.occupants);
  return found;
}

bool Admissions::request_fresh_reports(Time moment, std::uint64_t excused) {
  bool is_complete = true;
  for (Session* session : tenants()) {
    TenancyRecord& tenancy = *session->tenancy;
    if (tenancy.report.id == excused || !tenancy.is_behind(moment, time_now())) continue;
    is_complete = false;
    if (tenancy.owes_a_report()) continue;
    ++tenancy.report_requests_sent;
    tenancy.report_requested_at = time_now();
    session->send(ReportRequest{});
  }
  return is_complete;
}

// A report may lack a recent free or attachment, and so show less room than there is.
bool Admissions::has_fresh_reports_for(std::span<const Decision> decisions) {
  const auto is_grant = [](const Decision& one) { return one.kind == Decision::Kind::grant; };
  if (!std::ranges::all_of(decisions, is_grant)) {
    Time moment = doubt_since_.value_or(time_now());
    for (const Session* session : tenants()) {
      if (session->tenancy->open_want(time_now()))
        moment = std::max(moment, session->tenancy->wanting_since);
    }
    doubt_since_ = moment;
    if (!request_fresh_reports(moment)) return false;
  }
  doubt_since_.reset();
  return true;
}

void Admissions::answer(Session& session, const TenantReport& report) {
  require_plausible(report);
  if (Session* twin = tenant(report.id); twin != nullptr && twin != &session) twin->finish();
  if (report.has_lost_a_keeper) pause_end_ = started_ + 500ms;
  if (!session.tenancy) {
    session.tenancy = std::make_unique<TenancyRecord>();
    tenants_.push_back(&session);
  }
  next_decision_ = {};
  TenancyRecord& tenancy = *session.tenancy;
  const TenantReport before = tenancy.report;
  const bool wants_anew = tenancy.update(report, time_now());
  if (report.obstacle != before.obstacle && !report.obstacle.empty())
    log(text("{} cannot be suspended: {}", name_of(report.id), report.obstacle));
  if (report.phase != before.phase &&
      (report.phase == Phase::running || report.phase == Phase::away))
    log(text("{} is {}{}", name_of(report.id), is_partly_parked(report) ? "partly " : "",
             report.phase == Phase::running ? "running" : "off the GPU"));
  if (report.phase == Phase::running && tenancy.waking_since)
    counts_.wakes.add(milliseconds_since(*tenancy.waking_since));
  if (report.phase == Phase::running || report.awaits_command) tenancy.waking_since.reset();
  advance_evictions();
  if (wants_anew && !report.want.resumes) draw_on_reservation(session);
  if (wants_anew && report.want.resumes && !report.want.is_asked_to_wake) wake_group_of(tenancy);
}

void Admissions::wake_group_of(const TenancyRecord& caller) {
  const auto groups = groups_by_tenant(tenants(), catalog_);
  for (Session* session : tenants()) {
    TenancyRecord& other = *session->tenancy;
    if (groups.at(other.report.id) != groups.at(caller.report.id) ||
        other.report.role != Role::process || other.phase(time_now()) == Phase::running ||
        other.report.awaits_command || other.open_want(time_now()))
      continue;
    other.is_asked_to_wake = true;
    other.place_in_queue = caller.place_in_queue;
    session->send(WakeRequest{});
  }
}

void Admissions::draw_on_reservation(Session& asker) {
  const TenantReport& report = asker.tenancy->report;
  for (Session* session : tenants()) {
    TenancyRecord& holder = *session->tenancy;
    if (session == &asker || holder.report.role != Role::reservation ||
        holder.report.tree != report.tree || holder.unseen_grants.empty())
      continue;
    GpuBytes& reserved = holder.unseen_grants.front().bytes;  // It never reports again.
    add_to(reserved, report.want.bytes, -1);
    if (std::ranges::all_of(reserved, [](const auto& on) { return on.second >= 0; })) {
      grant(asker, report.want.bytes);
      return;
    }
    session->finish();
  }
}

bool Admissions::needs_timer() const {
  return process_evictions_.is_under_way() ||
         std::ranges::any_of(tenants(), [](const Session* session) {
           const TenancyRecord& tenancy = *session->tenancy;
           return tenancy.open_want(time_now()) || tenancy.is_awaited(time_now()) ||
                  tenancy.report.idle_ms != kNever || tenancy.report.role == Role::worker;
         });
}

// Nothing could make room for a lone one-off claim, which asks the driver anyway. So a first load
// need not wait the 17 ms that NVML takes to start.
bool Admissions::needs_gpu_usage() const {
  const std::vector<Session*> all = tenants();
  if (all.size() == 1 && all.front()->tenancy->report.role == Role::one_off &&
      catalog_.entries().empty() && time_now() >= settling_end_)
    return false;
  const bool checks_reserve = doubt_since_ || time_now() >= next_reserve_check_;
  return std::ranges::any_of(all, [&](const Session* one) {
    return one->tenancy->open_want(time_now()) ||
           (checks_reserve &&
            (is_partly_parked(one->tenancy->report) || one->tenancy->report.role == Role::worker));
  });
}

void Admissions::forget(Session& session) {
  if (!session.tenancy) return;
  const TenantReport& report = session.tenancy->report;
  if (report.role == Role::worker ? session.tenancy->grants_sent > 0
                                  : report.role == Role::process && total_of(report.own) > 0)
    settling_end_ = time_now() + 500ms;
  std::erase(tenants_, &session);
  next_decision_ = {};
}

// A decision looks at every tenant, so a request that concerns none of them does not bring one on.
void Admissions::serve() {
  const auto parked = bundle_evictions_.finish_checked();
  if (parked) counts_.decisions["park"] += *parked;
  if (!parked && time_now() < next_decision_) return;
  next_decision_ = time_now() + (kTick / 2);
  advance_evictions();
  if (time_now() >= pause_end_) decide_and_act();
  for (Session* session : tenants()) {
    const TenancyRecord& tenancy = *session->tenancy;
    // A process reports when it has what it wanted, and the others only stop reading.
    const bool waits = tenancy.report.role == Role::process
                           ? tenancy.report.want.serial != 0
                           : tenancy.open_want(time_now()).has_value();
    if (waits && time_now() > tenancy.wanting_since + kTick)
      session->say_waiting_for("room on the GPU");
  }
}

void Admissions::decide_and_act() {
  const std::vector<GpuUsage> usage = needs_gpu_usage() ? gpu_usage() : std::vector<GpuUsage>();
  if (time_now() >= next_reserve_check_) next_reserve_check_ = time_now() + 200ms;
  const Situation present = situation(usage);
  const std::vector<Decision> decisions = decide(present);
  if (!has_fresh_reports_for(decisions) || decisions.empty()) return;
  const auto groups = groups_by_tenant(tenants(), catalog_);
  std::map<std::uint64_t, std::vector<Session*>> evicted_by_group;
  for (const Decision& decision : decisions) {
    Session* const session = tenant(decision.occupant);
    if (decision.kind != Decision::Kind::grant && decision.kind != Decision::Kind::refuse) {
      if (evict(decision)) evicted_by_group[groups.at(decision.occupant)].push_back(session);
    } else if (session != nullptr && decision.kind == Decision::Kind::grant) {
      const auto request =
          std::ranges::find(present.queue, decision.occupant, &RoomRequest::occupant);
      if (request == present.queue.end() || request->companions.empty()) {
        grant(*session, decision.bytes);
      } else {
        grant_jointly(*request);
      }
    } else if (session != nullptr) {
      refuse(*session, decision);
    }
  }
  for (const auto& [group, members] : evicted_by_group) process_evictions_.start(members);
  advance_evictions();
}

void Admissions::advance_evictions() {
  process_evictions_.advance([this](std::uint64_t id) { return tenant(id); });
}

void Admissions::grant(Session& session, const GpuBytes& bytes) {
  TenancyRecord& tenancy = *session.tenancy;
  const Want& want = tenancy.report.want;
  const Grant given{want.serial, tenancy.report.role == Role::process ? bytes : want.bytes};
  tenancy.note_grant(given);
  tenancy.granted_at = time_now();
  session.send(given);
  if (tenancy.last_answered != want.serial) return;
  const std::int64_t waited = milliseconds_since(tenancy.wanting_since);
  ++counts_.decisions[want.resumes ? "resume" : "grant"];
  // A program's many allocations that fit would bury the rest.
  if (want.resumes || waited >= 20 || tenancy.report.role != Role::process) {
    counts_.waits.add(waited);
    log(text("{} has its room{} after {} ms", name_of(tenancy.report.id),
             want.resumes ? " to resume" : ", " + shown_bytes(want.bytes) + ",", waited));
  }
}

void Admissions::grant_jointly(const RoomRequest& request) {
  std::vector<std::uint64_t> ids = request.companions;
  ids.push_back(request.occupant);
  for (const std::uint64_t id : ids) {
    if (Session* member = tenant(id)) grant(*member, member->tenancy->report.want.bytes);
  }
}

void Admissions::refuse(Session& session, const Decision& decision) {
  TenancyRecord& tenancy = *session.tenancy;
  const auto& [uuid, available] = *decision.bytes.begin();
  tenancy.last_answered = tenancy.report.want.serial;
  ++counts_.decisions["refuse"];
  log(text("{} is refused {}: there can be room for {} only", name_of(decision.occupant),
           shown_bytes(tenancy.report.want.bytes), shown_bytes(decision.bytes)));
  session.send(Refusal{tenancy.last_answered, uuid, available, decision.is_final});
}

bool Admissions::evict(const Decision& decision) {
  std::string reason = "its idle time has passed";
  if (decision.kind == Decision::Kind::evict_for_budget)
    reason = "the budget is exceeded, and it is the least recently used";
  if (decision.kind == Decision::Kind::evict_for_reserve) reason = "the GPU is nearly full";
  if (decision.kind == Decision::Kind::evict_for_room)
    reason =
        text("{} needs the room, and it is the least recently used", name_of(decision.for_whom));
  if (decision.kind == Decision::Kind::preempt)
    reason = text("{} needs the room, and it is its turn", name_of(decision.for_whom));
  const std::string name = name_of(decision.occupant);
  if (Session* session = tenant(decision.occupant)) {
    if (session->tenancy->report.role == Role::worker) {
      log(text("ending {}: {}", name, reason));
      session->tenancy->last_order = 1;  // It answers by exiting, and counts as leaving until then.
      session->tenancy->ordered_at = time_now();
      session->send(Eviction{1});
      return false;
    }
    if (session->tenancy->report.role == Role::reservation) {
      session->finish();
      return false;
    }
    session->tenancy->may_stay = decision.may_stay;
    session->tenancy->is_preempted = decision.kind == Decision::Kind::preempt;
    if (session->tenancy->report.phase == Phase::running)
      ++counts_.decisions[counter_of(decision.kind)];
    log(text("suspending {}: {}{}", name, reason,
             decision.may_stay ? text("; only {} of it", shown_bytes(decision.bytes)) : ""));
    return true;
  }
  if (const Storage* storage = catalog_.storage_with_id(decision.occupant))
    bundle_evictions_.start(*storage, std::move(reason));
  return false;
}

}  // namespace vramp::detail
