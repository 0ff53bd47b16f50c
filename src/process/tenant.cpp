// What the program's threads and the Mover ask of the Tenant.

#include "process/tenant.hpp"

#include <sys/eventfd.h>

#include <algorithm>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "device/gate.hpp"
#include "process/mover.hpp"
#include "process/suspender.hpp"
#include "process/turns.hpp"
#include "protocol/budget.hpp"
#include "protocol/room.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

/// Calls that are closer than this belong to one piece of work.
constexpr std::chrono::milliseconds kQuiet = 100ms;

std::int64_t signed_size(std::size_t bytes) {
  return static_cast<std::int64_t>(std::min<std::size_t>(bytes, kLargestSize));
}

}  // namespace

void Tenant::start() {
  auto& tenant = process_local<Tenant>();
  const std::scoped_lock lock(tenant.starting_);
  if (tenant.report_due_) return;
  tenant.report_due_ = Descriptor(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
  if (!tenant.report_due_) throw system_error(errno, "start", "the connection to the keeper");
  tenant.settings_ = RunSettings::from_environment();
  tenant.directory_ = keeper_directory_setting();
  tenant.id_ = unpredictable_number() | 1U;
  if (tenant.settings_.idle_ms != kNever)
    start_thread("vramp-mover", [&tenant] { move_as_told(tenant); }).detach();
  start_thread("vramp-tenant", [&tenant] { tenant.stay_connected(); }).detach();
  set_admission(tenant);
  on_knock_at_gate([] { process_local<Tenant>().schedule_report(); });
}

void Tenant::schedule_report() noexcept { eventfd_write(report_due_.get(), 1); }

void Tenant::note_command(bool is_there) noexcept {
  is_commanded_ = is_there;
  schedule_report();
}

bool Tenant::has_grant_for(const Device& gpu, std::size_t bytes) const {
  return bytes_on(unspent_grants_, gpu.uuid()) >= signed_size(bytes);
}

void Tenant::spend(const std::string& uuid, std::int64_t bytes) {
  unspent_grants_[uuid] = std::max<std::int64_t>(0, unspent_grants_[uuid] - bytes);
}

void Tenant::take_in_hand(const Device& gpu, std::size_t bytes) {
  spend(gpu.uuid(), signed_size(bytes));
  in_hand_[std::this_thread::get_id()] = {{gpu.uuid(), signed_size(bytes)}};
}

std::optional<Refusal> Tenant::ask(Lock& lock, Want want) {
  want_ = std::move(want);
  const std::uint64_t serial = want_.serial = ++last_serial_;
  schedule_report();
  changed_.wait(lock, [&] { return want_.serial != serial; });
  return refusal_ && refusal_->serial == serial ? refusal_ : std::nullopt;
}

bool Tenant::await_room(Device& gpu, std::size_t bytes) {
  const auto is_served = [&] {
    const std::scoped_lock lock(mutex_);
    last_dealing_ = Clock::now();
    const std::int64_t beyond = bytes_on(unspent_grants_, gpu.uuid()) - signed_size(bytes);
    std::int64_t& spare = spare_[gpu.uuid()];
    spare = std::max<std::int64_t>(0, std::min(spare, beyond));
    return beyond >= 0;
  };
  // Coming back through the gate may wait for a resume, which leaves no grant unspent.
  while (!is_served()) {
    const StepOutside outside;
    if (!outside.is_outside()) return true;
    Lock lock(mutex_);
    if (!changed_.wait_for(lock, 100ms, [&] { return !is_wanting(); }) || move_ || was_away_)
      continue;
    const std::int64_t lack = signed_size(bytes) - bytes_on(unspent_grants_, gpu.uuid());
    Want want{.bytes = {{gpu.uuid(), lack}}};
    // Two that capture could wait for each other for ever.
    want.is_urgent = gate_has_captures() ? 1 : 0;
    if (want.is_urgent != 0) want.patience_ms = 30'000;
    const auto refusal = lack > 0 ? ask(lock, std::move(want)) : std::nullopt;
    if (refusal) return refusal->binds == 0;
  }
  return true;
}

void Tenant::take(Device& gpu, std::size_t bytes) {
  Lock lock(mutex_);
  for (int attempt = 0; !has_grant_for(gpu, bytes); ++attempt) {
    // The caller may hold the pool's lock, so nothing here waits for a victim. Another thread's
    // want may last until this one is out of the gate.
    if (attempt == 10 ||
        !changed_.wait_for(lock, 2s, [&] { return !is_wanting() || has_grant_for(gpu, bytes); }))
      throw no_room_from_keeper({0, gpu.uuid(), 0}, signed_size(bytes));
    const std::int64_t lack = signed_size(bytes) - bytes_on(unspent_grants_, gpu.uuid());
    const auto refusal =
        lack > 0 ? ask(lock, {.bytes = {{gpu.uuid(), lack}}, .patience_ms = 0}) : std::nullopt;
    if (refusal && refusal->binds != 0) throw no_room_from_keeper(*refusal, signed_size(bytes));
    if (refusal) return;
  }
  take_in_hand(gpu, bytes);
  last_dealing_ = Clock::now();
}

void Tenant::settle() noexcept {
  const std::scoped_lock lock(mutex_);
  if (in_hand_.erase(std::this_thread::get_id()) > 0) schedule_report();
}

void Tenant::take_again(Device& gpu, std::size_t bytes) {
  Lock lock(mutex_);
  if (move_ != Phase::returning) return;
  const std::uint64_t serial = last_serial_;
  schedule_report();
  while (!has_grant_for(gpu, bytes) && want_.serial == serial) {
    if (Suspender::of_this_process().is_exiting())
      throw Error(Errc::interrupted, gpu.name(), "the process is exiting");
    want_.is_stalled = 1;
    changed_.wait_for(lock, 100ms);
  }
  want_.is_stalled = 0;
  if (refusal_ && refusal_->serial == serial) throw OutOfMemory(gpu.name(), bytes, 0);
  take_in_hand(gpu, bytes);
}

void Tenant::between_restores(Device& gpu, const std::function<void()>& step) {
  std::optional<Turns> turns;
  failure_of([&] {
    turns.emplace(KeeperDirectory::create(directory_)).take_gpu(gpu.uuid(), Deadline::after(60s));
  });
  step();
}

MemoryInfo Tenant::memory(Device& gpu, MemoryInfo by_driver) {
  Lock lock(mutex_);
  changed_.wait_for(lock, 5s, [&] { return has_reported_; });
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
  const bool is_alone = headroom->is_alone != 0;
  if (is_alone || (headroom->is_moving == 0 &&
                   (rise < 0 || rise > std::min(signed_size(kGiB), known->second / 16))))
    known->second = headroom->ceiling;
  const auto free =
      static_cast<std::uint64_t>(std::max<std::int64_t>(0, known->second - headroom->used));
  if (is_alone) return {has_budget ? std::min(free, by_driver.free) : by_driver.free, total};
  return {std::min(free, total), total};
}

Tenant::Places Tenant::places() {
  Lock lock(mutex_);
  const std::int64_t bytes = total_of(report().own) + total_of(context_);
  lock.unlock();
  const Place place =
      ask_briefly<Place>(AskPlace{id_, bytes}).value_or(Place{1, Budget().spill_folder()});
  if (place.fits_in_memory != 0) return {"", place.spill};
  if (!place.spill.empty()) return {place.spill, ""};
  throw OutOfMemory("host", static_cast<std::uint64_t>(bytes), 0, Limit::device,
                    "host memory would pass its budget, and there is no folder on a disk",
                    "Name one with `vramp budget --spill`.");
}

Tenant::Task Tenant::next_task() {
  for (Lock lock(mutex_);; changed_.wait_for(lock, was_away_ ? 1000ms : 25ms)) {
    if (is_evicted_) return Task::leave;
    const Clock::time_point now = Clock::now();
    if (now < next_task_) continue;
    const Suspender::Whereabouts where = Suspender::of_this_process().whereabouts();
    if (where.is_asleep && (is_summoned_ || gate_has_waiters())) return Task::come_back;
    if (where.stage != Stage::running) continue;
    is_summoned_ = false;
    if (idle_since_ || now - last_activity_ < kQuiet) continue;
    look_began_ = now;
    return Task::look_for_work;
  }
}

void Tenant::note_look(bool is_finished, std::string obstacle) {
  const std::scoped_lock lock(mutex_);
  observe();
  if (!obstacle_end_) obstacle_ = std::move(obstacle);
  if (!is_finished) last_activity_ = Clock::now();
  if (last_activity_ < look_began_) idle_since_ = last_activity_;
  schedule_report();
}

bool Tenant::is_still_idle() {
  const std::scoped_lock lock(mutex_);
  observe();
  if (!idle_since_ || gate_has_waiters()) return false;
  move_ = Phase::leaving;
  want_ = {};  // A thread that was waiting for room asks again, after the resume.
  unspent_grants_.clear();
  changed_.notify_all();
  return true;
}

void Tenant::note_context(GpuBytes bytes) {
  const std::scoped_lock lock(mutex_);
  context_ = std::move(bytes);
}

void Tenant::end_leaving(std::string trouble) {
  const std::scoped_lock lock(mutex_);
  move_.reset();
  is_evicted_ = false;
  idle_since_.reset();
  last_activity_ = Clock::now();
  if (!trouble.empty()) {
    obstacle_ = std::move(trouble);
    obstacle_end_ = Clock::now() + 30s;
  }
  observe();
  schedule_report();
}

bool Tenant::await_return(Want want) {
  Lock lock(mutex_);
  want.is_summoned = is_summoned_ ? 1 : 0;
  is_summoned_ = false;
  want_ = std::move(want);
  want_.serial = ++last_serial_;
  schedule_report();
  while (move_ != Phase::returning) {
    if (!Suspender::of_this_process().whereabouts().is_asleep) return false;
    changed_.wait_for(lock, 100ms);
  }
  return true;
}

void Tenant::note_restored(const GpuBytes& context) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [uuid, bytes] : context) spend(uuid, bytes);
}

void Tenant::end_returning(bool has_failed) {
  const std::scoped_lock lock(mutex_);
  move_.reset();
  if (want_.resumes != 0) want_ = {};
  unspent_grants_.clear();
  in_hand_.clear();
  if (has_failed) next_task_ = Clock::now() + 500ms;
  observe();
  schedule_report();
}

}  // namespace vramp::detail
