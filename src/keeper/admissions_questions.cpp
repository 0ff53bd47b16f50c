// The answers of Admissions that grant and evict nothing.

#include <algorithm>

#include "base/log.hpp"
#include "base/text.hpp"
#include "keeper/admissions.hpp"

namespace vramp::detail {
namespace {

std::string in_words(Wait::Reason reason, const std::string& other) {
  switch (reason) {
    case Wait::Reason::earlier_request:
      return text("behind {}, whose request comes first", other);
    case Wait::Reason::busy:
      return text("for {}, which is busy", other);
    case Wait::Reason::just_woken:
      return text("for {}, which has only just begun to run", other);
    case Wait::Reason::higher_priority:
      return text("for {}, which is in use and has a higher priority", other);
    case Wait::Reason::leaving:
      return text("for {}, which is leaving", other);
    case Wait::Reason::never_evicted:
      return text("for {}, which cannot be evicted", other);
    default:
      return "for room that vramp does not control, or for a larger budget";
  }
}

}  // namespace

void Admissions::answer(Session& session, const AskHeadroom& question) {
  require_plausible(question.report);
  // Its next report may be a moment away, and what it has been promised it can have anyway.
  auto as_it_asks = std::make_unique<TenancyRecord>();
  as_it_asks->update(question.report, Deadline::Clock::now());
  as_it_asks->report.promised.clear();
  const std::vector<GpuUsage> usage = gpu_usage();
  // A process that has only started NVML is no tenant, and counts as one for this question.
  Session* const known = tenant(question.report.id);
  Session& asker = known != nullptr ? *known : session;
  const bool is_guest = !asker.tenancy;
  if (is_guest) tenants_.push_back(&asker);
  std::swap(asker.tenancy, as_it_asks);
  Situation now = situation(usage);
  std::swap(asker.tenancy, as_it_asks);
  if (is_guest) tenants_.pop_back();
  // What its tree has reserved is its own to take.
  std::erase_if(now.occupants, [&](const Occupant& one) {
    const Session* holder = tenant(one.id);
    return holder != nullptr && holder->tenancy->report.role == Role::reservation &&
           holder->tenancy->report.tree == question.report.tree;
  });
  Headroom headroom{.ceiling = ceiling_for(now, question.report.id, question.uuid),
                    .is_alone = true};
  for (const Occupant& one : now.occupants) {
    if (one.id == question.report.id) {
      headroom.used = bytes_on(one.held, question.uuid) - bytes_on(one.promised, question.uuid);
    } else if (one.is_evictable || total_of(one.absent) > 0 || one.phase != Phase::running) {
      headroom.is_alone = false;
    }
    const Session* const neighbour = one.id != question.report.id ? tenant(one.id) : nullptr;
    if (neighbour != nullptr && (one.phase == Phase::leaving || one.phase == Phase::returning ||
                                 neighbour->tenancy->report.is_commanded)) {
      headroom.is_moving = true;
      headroom.is_alone = false;
    }
  }
  if (now.budget.contains(question.uuid)) headroom.budget = now.budget.at(question.uuid);
  if (!now.free.contains(question.uuid)) headroom.is_alone = true;
  session.send(headroom);
}

void Admissions::answer(Session& session, const AskPlace& question) {
  std::int64_t on_host = std::clamp<std::int64_t>(question.bytes, 0, kLargestSize);
  const std::int64_t own = on_host;
  for (const Session* other : tenants()) {
    if (other->tenancy->report.id != question.id)
      on_host += other->tenancy->host_bytes(Deadline::Clock::now());
  }
  const bool fits = on_host <= budget().host.value_or(INT64_MAX);
  if (Session* asker = tenant(question.id); asker != nullptr && fits) {
    asker->tenancy->expected_on_host = own;
    asker->tenancy->expected_until = Deadline::Clock::now() + std::chrono::seconds(30);
  }
  const std::string spill = budget_.spill_folder();
  if (!fits) {
    ++counts_.decisions["spill"];
    log(text("{} goes to {}: host memory would pass its budget", name_of(question.id),
             spill.empty() ? "no disk" : quote(spill)));
  }
  session.send(Place{fits, spill});
}

void Admissions::answer(Session& session, const AskOverview& /*question*/) {
  const std::vector<GpuUsage> usage = gpu_usage();
  const Situation now = situation(usage);
  Overview overview = counts_;
  overview.free = now.free;
  overview.waiting = now.queue.size();
  const std::vector<Wait> waits = explain_waits(now);
  for (const GpuUsage& gpu : usage)
    overview.total[gpu.uuid] = static_cast<std::int64_t>(gpu.memory.total);
  for (const Occupant& one : now.occupants) {
    add_to(overview.used, one.held);
    if (const Session* found = tenant(one.id)) {
      const TenancyRecord& tenancy = *found->tenancy;
      GpuBytes held = one.held;
      for (const auto& [uuid, bytes] : one.absent) held.try_emplace(uuid);
      for (const auto& [uuid, bytes] : tenancy.report.want.bytes) {
        if (bytes > 0) held.try_emplace(uuid);
      }
      TenantView view{tenancy.report.name,
                      found->pid,
                      tenancy.state(Deadline::Clock::now()),
                      held,
                      tenancy.report.host_bytes,
                      tenancy.report.disk_bytes,
                      tenancy.report.savings,
                      tenancy.report.role == Role::worker,
                      tenancy.report.pinned_bytes};
      if (const auto wait = std::ranges::find(waits, one.id, &Wait::occupant);
          wait != waits.end()) {
        const Session* const other = tenant(wait->for_whom);
        view.waits_for = other != nullptr ? other->pid : 0;
        view.why_waiting = in_words(wait->reason, other != nullptr ? name_of(wait->for_whom)
                                                                   : "a bundle or a shared object");
      }
      session.send(view);
    }
  }
  session.send(overview);
}

}  // namespace vramp::detail
