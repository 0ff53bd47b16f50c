// What the program's threads and the AutoSuspender ask of the Tenant.

#include "agent/tenant.hpp"

#include <algorithm>
#include <utility>

#include "agent/auto_suspender.hpp"
#include "agent/suspender.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/thread.hpp"
#include "device/gate.hpp"
#include "program/share_suspension.hpp"
#include "protocol/budget.hpp"
#include "protocol/room.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

/// Calls that are closer than this belong to one piece of work.
constexpr std::chrono::milliseconds kQuiet = 100ms;

/// The keeper gives up on a silent member sooner, and then releases the others.
constexpr std::chrono::seconds kOrderPatience = 3s;

}  // namespace

GpuBytes without_margin(const BytesByUuid& restore_needs) {
  GpuBytes context;
  for (const auto& [uuid, bytes] : restore_needs)
    context[uuid] = static_cast<std::int64_t>(bytes - std::min(bytes, kRestoreMargin));
  return context;
}

void Tenant::start() {
  auto& tenant = process_local<Tenant>();
  const MutexLock lock(tenant.starting_);
  if (tenant.account_.event()) return;
  tenant.settings_ = RunSettings::from_environment();
  tenant.directory_ = keeper_directory_setting();
  tenant.id_ = unpredictable_number() | 1U;
  tenant.account_.prepare();
  if (tenant.settings_.idle_ms != kNever) tenant.start_auto_suspender();
  start_thread("vramp-tenant", [&tenant] { tenant.stay_connected(); }).detach();
  tenant.account_.open();
  signal_waiters_to(tenant.account_.event().get());
}

void Tenant::start_auto_suspender() {
  std::call_once(has_auto_suspender_, [this] {
    start_thread("vramp-sleep", [this] { run_auto_suspender(*this); }).detach();
  });
}

void Tenant::adopt(const std::string& name) {
  start_auto_suspender();
  const MutexLock lock(mutex_);
  if (!name.empty()) settings_.name = name;
}

Tenant* Tenant::of_this_process() noexcept {
  return account() != nullptr ? &process_local<Tenant>() : nullptr;
}

void Tenant::note_command(bool is_there) noexcept {
  is_commanded_ = is_there;
  account_.schedule_report();
}

std::optional<TenantReport> Tenant::report_for_question() {
  MutexLock lock(mutex_);
  changed_.wait_for(lock, 5s, [&]() REQUIRES(mutex_) { return has_reported_; });
  return is_keeper_stopped_ ? std::nullopt : std::optional(report());
}

Tenant::SaveFolders Tenant::save_folders(std::uint64_t copy_bytes) const {
  const std::int64_t bytes =
      static_cast<std::int64_t>(copy_bytes) +
      total_of(without_margin(Suspender::of_this_process().summary().restore_needs));
  const Place place =
      ask_briefly<Place>(AskPlace{id_, bytes}).value_or(Place{true, Budget().spill_folder()});
  if (place.fits_in_memory) return {"", place.spill};
  if (!place.spill.empty()) return {place.spill, ""};
  throw OutOfMemory("host", static_cast<std::uint64_t>(bytes), 0, Limit::device,
                    "host memory would pass its budget, and there is no folder on a disk",
                    "Name one with `vramp budget --spill`.");
}

Tenant::Task Tenant::next_task() {
  for (MutexLock lock(mutex_);; changed_.wait_for(lock, was_away_ ? 1000ms : 25ms)) {
    if (!orders_.empty()) return Task::leave;
    const Clock::time_point now = Clock::now();
    if (now < next_task_) continue;
    const MemberState where = Suspender::of_this_process().summary().state;
    // The keeper wakes the whole group, but a member must not depend on that.
    if (where.wake == WakeRule::on_call &&
        (is_asked_to_wake_ || gate_has_waiters() || is_awaited_by_sharers()))
      return Task::come_back;
    if (where.stage != Stage::running) continue;
    is_asked_to_wake_ = false;
    if (settings_.idle_ms == kNever || idle_since_ || now - last_activity_ < kQuiet) continue;
    idle_check_began_ = now;
    return Task::check_if_idle;
  }
}

void Tenant::record_idle_check(bool is_finished, std::string obstacle) {
  const MutexLock lock(mutex_);
  observe();
  if (!obstacle_end_) obstacle_ = std::move(obstacle);
  if (!is_finished) last_activity_ = Clock::now();
  if (last_activity_ < idle_check_began_) idle_since_ = last_activity_;
  account_.schedule_report();
}

std::optional<Eviction> Tenant::next_order(bool is_preempted) {
  MutexLock lock(mutex_);
  // Another member's kernels may take that long to finish.
  const std::chrono::milliseconds drain(is_preempted ? settings_.timeout_ms : 0);
  changed_.wait_for(lock, kOrderPatience + drain, [&]() REQUIRES(mutex_) {
    return !orders_.empty() || (!is_preempted && gate_has_waiters());
  });
  if (orders_.empty()) return std::nullopt;
  Eviction order = std::move(orders_.front());
  orders_.pop_front();
  order_taken_ = order.serial;
  move_began_ = Clock::now();
  return order;
}

void Tenant::note_order_done(const Eviction& order) {
  const MutexLock lock(mutex_);
  last_order_ = {order.serial, true};
  account_.schedule_report();
}

bool Tenant::is_still_idle() {
  const MutexLock lock(mutex_);
  observe();
  return idle_since_ && !gate_has_waiters();
}

void Tenant::end_leaving(std::string trouble) {
  const MutexLock lock(mutex_);
  if (last_order_.serial != order_taken_) {
    last_order_ = {order_taken_, false};
    // A drain that failed has held up the program, which must not spend most of its time that way.
    next_order_ = Clock::now() + 500ms + (4 * (Clock::now() - move_began_));
  } else {
    leaving_time_ = Clock::now() - move_began_;
  }
  idle_since_.reset();
  // A sleeper's idle time goes on, since it says when the rest of it leaves.
  if (!is_away(Suspender::of_this_process().summary().state.stage)) last_activity_ = Clock::now();
  if (!trouble.empty()) {
    obstacle_ = std::move(trouble);
    obstacle_end_ = Clock::now() + 30s;
  }
  observe();
  account_.end_move();
  account_.schedule_report();
}

void Tenant::request_wake() {
  const MutexLock lock(mutex_);
  is_asked_to_wake_ = true;
}

bool Tenant::is_asked_to_wake() {
  const MutexLock lock(mutex_);
  return is_asked_to_wake_;
}

bool Tenant::await_return(Want want) {
  MutexLock lock(mutex_);
  const bool was_asked = want.is_asked_to_wake = std::exchange(is_asked_to_wake_, false);
  account_.ask_to_return(std::move(want));
  while (account_.statement().phase != Phase::returning) {
    if (Suspender::of_this_process().summary().state.wake != WakeRule::on_call) return false;
    if (!orders_.empty()) {
      is_asked_to_wake_ = is_asked_to_wake_ || was_asked;
      return false;
    }
    changed_.wait_for(lock, 100ms);
  }
  move_began_ = Clock::now();
  return true;
}

void Tenant::end_returning(std::chrono::milliseconds pause) {
  const MutexLock lock(mutex_);
  next_task_ = Clock::now() + pause;
  const bool has_returned = account_.statement().phase == Phase::returning;
  observe();
  if (has_returned) returning_time_ = Clock::now() - move_began_;
  account_.end_move();
  account_.schedule_report();
}

}  // namespace vramp::detail
