// What the program's threads and the AutoSuspender ask of the Tenant.

#include "agent/tenant.hpp"

#include <algorithm>
#include <utility>

#include "agent/auto_suspender.hpp"
#include "agent/suspender.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/thread.hpp"
#include "device/gate.hpp"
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
  if (tenant.settings_.idle_ms != kNever)
    start_thread("vramp-sleep", [&tenant] { run_auto_suspender(tenant); }).detach();
  start_thread("vramp-tenant", [&tenant] { tenant.stay_connected(); }).detach();
  tenant.account_.open();
  signal_waiters_to(tenant.account_.event().get());
}

Tenant* Tenant::of_this_process() noexcept {
  return account() != nullptr ? &process_local<Tenant>() : nullptr;
}

void Tenant::note_command(bool is_there) noexcept {
  is_commanded_ = is_there;
  account_.schedule_report();
}

MemoryInfo Tenant::memory(Device& gpu, MemoryInfo by_driver) {
  MutexLock lock(mutex_);
  changed_.wait_for(lock, 5s, [&]() REQUIRES(mutex_) { return has_reported_; });
  if (is_keeper_stopped_) return by_driver;
  const AskHeadroom question{report(), gpu.uuid()};
  lock.unlock();
  const auto headroom = ask_briefly<Headroom>(question);
  if (!headroom) return by_driver;
  const bool has_budget = headroom->budget != kNever;
  const std::uint64_t total =
      has_budget ? std::min(by_driver.total, static_cast<std::uint64_t>(headroom->budget))
                 : by_driver.total;
  lock.lock();
  // The keeper's figures are rough by a neighbour's context, or by a piece while one moves. A
  // program may take a rise for a fault.
  const auto [known, is_first] = ceilings_.try_emplace(gpu.uuid(), headroom->ceiling);
  const std::int64_t rise = headroom->ceiling - known->second;
  const bool is_alone = headroom->is_alone;
  if (is_alone ||
      (!headroom->is_moving &&
       (rise < 0 || rise > std::min(static_cast<std::int64_t>(kGiB), known->second / 16))))
    known->second = headroom->ceiling;
  const auto free =
      static_cast<std::uint64_t>(std::max<std::int64_t>(0, known->second - headroom->used));
  if (is_alone) return {has_budget ? std::min(free, by_driver.free) : by_driver.free, total};
  return {std::min(free, total), total};
}

Tenant::SaveFolders Tenant::save_folders() {
  MutexLock lock(mutex_);
  const std::int64_t bytes =
      total_of(report().own) +
      total_of(without_margin(Suspender::of_this_process().summary().restore_needs));
  lock.unlock();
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
    if (where.wake == WakeRule::on_call && (is_asked_to_wake_ || gate_has_waiters()))
      return Task::come_back;
    if (where.stage != Stage::running) continue;
    is_asked_to_wake_ = false;
    if (idle_since_ || now - last_activity_ < kQuiet) continue;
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

std::optional<Eviction> Tenant::next_order() {
  MutexLock lock(mutex_);
  changed_.wait_for(lock, kOrderPatience,
                    [&]() REQUIRES(mutex_) { return !orders_.empty() || gate_has_waiters(); });
  if (orders_.empty()) return std::nullopt;
  const Eviction order = orders_.front();
  orders_.pop_front();
  order_taken_ = order.serial;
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
  if (last_order_.serial != order_taken_) last_order_ = {order_taken_, false};
  idle_since_.reset();
  last_activity_ = Clock::now();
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
  want.is_asked_to_wake = std::exchange(is_asked_to_wake_, false);
  account_.ask_to_return(std::move(want));
  while (account_.statement().phase != Phase::returning) {
    if (Suspender::of_this_process().summary().state.wake != WakeRule::on_call) return false;
    changed_.wait_for(lock, 100ms);
  }
  return true;
}

void Tenant::end_returning(bool has_failed) {
  const MutexLock lock(mutex_);
  if (has_failed) next_task_ = Clock::now() + 500ms;
  observe();
  account_.end_move();
  account_.schedule_report();
}

}  // namespace vramp::detail
