#include "agent/suspender.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>
#include <utility>

#include "agent/termination.hpp"
#include "base/failure.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "device/account.hpp"
#include "device/checkpoint_driver.hpp"
#include "device/discovery.hpp"
#include "model/bundle_lease.hpp"
#include "program/peer_access.hpp"
#include "program/program.hpp"
#include "program/share_suspension.hpp"
#include "suspend/coordinator.hpp"
#include "suspend/obstacles.hpp"
#include "suspend/peers.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {
namespace {

/// Another member may still be saving, or waiting for its restore.
constexpr std::chrono::seconds kPatienceWithGroup(60);

bool driver_has_this_process(ProcessState state) {
  return driver_process_state(getpid()) == static_cast<std::uint32_t>(state);
}

void unlock_this_process() {
  if (driver_has_this_process(ProcessState::locked)) driver_unlock(getpid());
}

void checkpoint_this_process(std::int64_t timeout_ms) {
  if (driver_has_this_process(ProcessState::running))
    driver_lock(getpid(), std::chrono::milliseconds(timeout_ms));
  try {
    driver_checkpoint(getpid());
  } catch (...) {
    failure_of(unlock_this_process);
    throw;
  }
}

Error only_for_the_keeper() {
  return {Errc::refused, std::to_string(getpid()), "only the keeper may ask for that step"};
}

ReportedObstacle present_obstacle() {
  const Obstacle* found = obstacle_to_suspension();
  // NCCL's threads leave its buffers alone while no collective is under way.
  const Obstacle* const without_nccl = has_host_memory_open_to_cpu() ? &kHostMemoryOfCpu : nullptr;
  const Obstacle* const with_nccl =
      environment("NCCL_MULTI_RANK_GPU_ENABLE").value_or("0") != "0" ? &kRanksOnOneGpu : nullptr;
  // Looking for NCCL reads /proc, so it is done only if the answer matters.
  if (found == nullptr && with_nccl != without_nccl)
    found = uses_nccl(ProcessHandle(getpid())) ? with_nccl : without_nccl;
  if (found == nullptr) return {};
  return {found->what, found->remedy, found->allows_keep_context};
}

std::map<Device*, std::uint64_t> private_bytes_by_gpu() {
  std::map<Device*, std::uint64_t> sums;
  for (const Mapping& mapping : parkable_mappings())
    sums[mapping.device] += mapping.private_bytes();
  return sums;
}

}  // namespace

Suspender& Suspender::of_this_process() { return process_local<Suspender>(); }

void Suspender::prepare_for_exit() {
  // Finalizing calls the earlier handler, and is the only way to take it off the list.
  static thread_local bool replacing = false;
  static char handler_group = 0;
  replacing = true;
  abi::__cxa_finalize(&handler_group);
  replacing = false;
  const auto handler = [](void* /*unused*/) {
    if (!replacing) of_this_process().on_process_exit();
  };
  if (abi::__cxa_atexit(handler, nullptr, &handler_group) == 0) return;
  throw Error(Errc::not_found, std::to_string(getpid()), text("process {} is exiting", getpid()));
}

void Suspender::on_process_exit() noexcept {
  turn_this_thread_away();
  exiting_ = true;  // First, since a wake that waits for room has the mutex.
  if (account() != nullptr) account()->stop_waiting();
  const MutexLock lock(step_mutex_);
  if (!is_away(state_.stage)) release();
}

void Suspender::publish_state(MemberState state) {
  state_ = state;
  if (is_away(state.stage)) note_parked_to_sharers();
  const MutexLock lock(status_mutex_);
  status_.state = state;
}

Suspender::Summary Suspender::summary() {
  const MutexLock lock(status_mutex_);
  return {status_.state, status_.host_bytes, status_.disk_bytes, status_.savings, restore_needs_};
}

AgentStatus Suspender::status() {
  MutexLock lock(status_mutex_);
  AgentStatus status = status_;
  lock.unlock();
  auto held =
      status.state.stage == Stage::partly_parked ? mapped_bytes() : std::map<Device*, HeldBytes>();
  for (const auto& [gpu, bytes] : private_bytes_by_gpu()) {
    status.regions.push_back({gpu->uuid(), bytes});
    if (status.state.stage == Stage::partly_parked)
      status.left.push_back({gpu->uuid(), bytes - std::min(bytes, held[gpu].evacuated)});
  }
  if (account() != nullptr) status.prefilled = account()->statement().prefilled;
  status.unmanaged = unmanaged_kinds_of_memory();
  status.obstacle = present_obstacle();
  adopt_orphaned_shares();
  for (const auto& [gpu, shares] : bytes_of_shares()) {
    if (shares.evacuated > 0) status.detached.push_back({gpu->uuid(), shares.evacuated});
  }
  return status;
}

MemberState Suspender::destination_of(Step step) const {
  const std::string pid = std::to_string(getpid());
  if (exiting_) throw Error(Errc::not_found, pid, text("process {} is exiting", pid));
  if (const auto next = state_after(step, state_)) return *next;
  throw Error(Errc::refused, pid, text("process {} is not in the state for that", pid));
}

void Suspender::take(const AgentRequest& request, const Deadline& deadline) {
  const MutexLock lock(step_mutex_);
  // Another tool may have had the driver checkpoint or restore this process.
  if (is_away(state_.stage) && !state_after(request.step, state_)) {
    const bool is_off = driver_has_this_process(ProcessState::checkpointed);
    publish_state(is_off ? MemberState{Stage::checkpointed, state_.wake} : parked_state());
  }
  MemberState next = destination_of(request.step);
  if (request.meeting != 0 && !group_markers_.contains(request.meeting))
    group_markers_[request.meeting] = make_group_marker(request.meeting);
  if (request.step == Step::evacuate || request.step == Step::restore) next = parked_state();
  switch (request.step) {
    case Step::close:
      close(request);
      break;
    case Step::drain:
      drain(deadline);
      failure_of(release_freed_memory);
      break;
    case Step::save:
      save(request, deadline);
      break;
    case Step::evacuate:
      publish_state(next);
      for (auto& [gpu, image] : images_) image.evacuate();
      break;
    case Step::save_and_evacuate:
      if (!is_away(state_.stage)) throw only_for_the_keeper();
      save_in_pieces(request, "", [] {});
      break;
    case Step::checkpoint:
      checkpoint(request);
      break;
    case Step::restore:
      restore();
      publish_state(next);
      unlock_this_process();
      break;
    case Step::wake:
      wake(deadline);
      break;
    case Step::release:
      release();
      break;
    case Step::disable_auto_wake:
      if (state_.wake == WakeRule::on_call) limit_termination();
      break;
    case Step::enable_auto_wake:
      leave_termination_alone();
      break;
    default:
      throw only_for_the_keeper();
  }
  publish_state(next);
  // A plain suspension leaves nothing on the GPU, not even a worker.
  if (request.step == Step::evacuate) tell_workers(keep_copy_);
  if (request.step == Step::save_and_evacuate || request.step == Step::disable_auto_wake)
    tell_workers(request.keep_copy);
}

// The room has just been checked, so nothing may delay the restore, and a worker can be slow.
void Suspender::restore() {
  std::vector<std::pair<Image*, std::uint64_t>> with_needs;
  for (const auto& [uuid, bytes] : summary().restore_needs) {
    for (auto& [gpu, image] : images_) {
      // Without its needs, nothing tells how much room the worker has to leave.
      if (gpu->uuid() == uuid && is_own_checkpoint_ && image.has_worker())
        with_needs.emplace_back(&image, bytes);
    }
  }
  is_own_checkpoint_ = false;
  const auto begin_waking = [&] {
    exempt_this_thread();
    for (const auto& need : with_needs) failure_of([&] { need.first->begin_waking(need.second); });
  };
  std::thread beside =
      with_needs.empty() ? std::thread() : start_thread("vramp-wake", begin_waking);
  const std::vector<std::pair<std::string, std::string>> moves(moves_.begin(), moves_.end());
  const auto failure = failure_of([&] { driver_restore(getpid(), moves); });
  if (beside.joinable()) beside.join();
  if (failure) std::rethrow_exception(failure);
  moves_.clear();
}

void Suspender::restore_by(const GpuMoves& moves) {
  const MutexLock step_lock(step_mutex_);
  moves_ = moves;
  const MutexLock lock(status_mutex_);
  for (const auto& [uuid, bytes] : std::exchange(restore_needs_, {}))
    restore_needs_[after_moves(uuid, moves)] = bytes;
}

void Suspender::limit_termination_while_held() {
  const MutexLock lock(step_mutex_);
  if (state_.stage == Stage::held) limit_termination();
}

void Suspender::close(const AgentRequest& request) {
  prepare_for_exit();
  keeps_context_ = request.keeps_context;
  refuse_obstacle(getpid(), present_obstacle(), keeps_context_);
  survey_gpus();  // Later, a thread at the gate could be in the middle of it.
  if (request.meeting != 0 && has_gpu_peers(ProcessHandle(getpid())))
    meeting_.emplace(request.meeting);
  close_gate();
}

void Suspender::drain(const Deadline& deadline) {
  const std::optional<Meeting> meeting = std::exchange(meeting_, std::nullopt);
  const auto await_own_work = [keeps_context = keeps_context_](const Deadline& limit) {
    await_empty_gate(limit);
    refuse_obstacle(getpid(), present_obstacle(), keeps_context);
    await_all_gpu_work(limit);
  };
  try {
    if (meeting) {
      meeting->drain(await_own_work, deadline);
    } else {
      await_own_work(deadline);
    }
  } catch (const Error& error) {
    if (error.code() != Errc::timed_out) throw;
    throw Error(Errc::timed_out, std::to_string(getpid()),
                text("timed out while waiting for {}", error.subject()),
                "It is still running. Try again with a longer timeout.");
  }
}

void Suspender::require_quiet(const Deadline& deadline, bool keeps_context) {
  const MutexLock lock(step_mutex_);
  if (exiting_ || process_exiting()) return;
  close({.keeps_context = keeps_context});
  const auto failure = failure_of([&] {
    step_mutex_.assume_held();
    drain(deadline);
  });
  open_gate();
  if (failure) std::rethrow_exception(failure);
}

MemberState Suspender::parked_state() const {
  return {is_all_saved_ ? Stage::parked : Stage::partly_parked, state_.wake};
}

// What the driver holds cannot be asked afterwards, so this works out what a restore will need.
void Suspender::checkpoint(const AgentRequest& request) {
  Footprint footprint = request.footprint;
  for (Footprint::OnGpu& gpu : footprint.gpus) gpu.margin_limit = kRestoreMargin;
  // Where NVML does not list the process, each GPU that it uses needs room for an estimate.
  std::vector<GpuUsage> usage;
  if (footprint.gpus.empty() && state_.wake == WakeRule::on_call) {
    usage = read_gpu_usage();
    std::erase_if(usage, [used = gpus_in_use()](const GpuUsage& gpu) {
      return std::ranges::none_of(used, [&](const Device* one) { return one->uuid() == gpu.uuid; });
    });
  }
  for (auto& [gpu, image] : images_) image.cancel_waking();
  let_go_of_shares({});
  suspend_peer_access();
  const ProcessHandle self(getpid());
  checkpoint_this_process(request.timeout_ms);
  try {
    BytesByUuid needs =
        room_needed(std::array{Checkpointed{footprint, self.private_bytes()}}, {}, usage);
    const MutexLock lock(status_mutex_);
    restore_needs_ = std::move(needs);
    is_own_checkpoint_ = true;
  } catch (...) {
    // The checkpoint stands, and without those needs only a command can restore it safely.
    publish_state({Stage::checkpointed, WakeRule::on_command});
    throw;
  }
}

Deadline Suspender::for_the_group(const Deadline& deadline) const {
  return Deadline::after(kPatienceWithGroup).or_when([this, deadline] {
    deadline.check("the rest of its group");
    return exiting_.load();
  });
}

void Suspender::unshare(const Deadline& deadline) {
  const MutexLock lock(step_mutex_);
  std::ignore = destination_of(Step::checkpoint);
  let_go_of_shares(deadline);
}

void Suspender::let_go_of_shares(const Deadline& deadline) {
  refuse_obstacle(getpid(), present_obstacle(), false);
  detach_shares(for_the_group(deadline));
}

// The shares come first, since other members wait for those that this one makes.
void Suspender::wake(const Deadline& deadline) {
  unlock_this_process();
  BundleLease::reattach_all();
  bool has_images = false;
  try {
    resume_peer_access();
    attach_shares(for_the_group(deadline));
    wake_images();
    has_images = true;
    await_sharers(for_the_group(deadline));
  } catch (...) {
    for (auto& [gpu, image] : images_) {
      if (has_images) image.evacuate();
      image.cancel_waking();
    }
    note_parked_to_sharers();
    throw;
  }
}

void Suspender::release() noexcept {
  group_markers_.clear();
  if (state_.stage == Stage::running) return;
  for (auto& [gpu, image] : images_) image.finish();
  is_all_saved_ = is_own_checkpoint_ = false;
  meeting_.reset();
  leave_termination_alone();
  publish_state({});
  open_gate();
}

void Suspender::release_unless_parked() noexcept {
  const MutexLock lock(step_mutex_);
  for (auto& [gpu, image] : images_) image.cancel_waking();
  if (exiting_ || is_away(state_.stage)) return;
  release();
  for (auto& [gpu, image] : images_) {
    if (!keep_copy_) image.drop_copy();
  }
  publish_stored_bytes();
}

}  // namespace vramp::detail
