#include "agent/suspender.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>

#include "agent/termination.hpp"
#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/account.hpp"
#include "device/checkpoint_driver.hpp"
#include "device/discovery.hpp"
#include "program/program.hpp"
#include "suspend/coordinator.hpp"
#include "suspend/obstacles.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {
namespace {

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

void refuse_obstacles() {
  if (const auto obstacle = obstacle_to_suspension()) throw obstructed(getpid(), *obstacle);
}

std::map<Device*, std::uint64_t> private_bytes_by_gpu() {
  std::map<Device*, std::uint64_t> sums;
  for (const Mapping& mapping : parkable_mappings())
    sums[mapping.device] += mapping.shared ? 0 : mapping.addresses.size();
  return sums;
}

void close_gate_for_suspension() {
  Suspender::prepare_for_exit();
  refuse_obstacles();
  survey_gpus();  // Later, a thread at the gate could be in the middle of it.
  close_gate();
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
  if (state_.stage < Stage::parked) release();
}

void Suspender::publish_state(MemberState state) {
  state_ = state;
  const MutexLock lock(status_mutex_);
  status_.state = state;
}

void Suspender::publish_stored_bytes() {
  const MutexLock lock(status_mutex_);
  status_.host_bytes = status_.disk_bytes = 0;
  status_.folder.clear();
  status_.savings = {};
  for (const auto& [gpu, image] : images_) {
    (image.folder().empty() ? status_.host_bytes : status_.disk_bytes) += image.stored_bytes();
    if (!image.folder().empty()) status_.folder = image.folder();
    status_.savings.add(image.savings());
  }
}

void Suspender::publish_copied_bytes(std::uint64_t bytes) {
  const MutexLock lock(status_mutex_);
  status_.copied_bytes = bytes;
}

Suspender::Summary Suspender::summary() {
  const MutexLock lock(status_mutex_);
  return {status_.state, status_.host_bytes, status_.disk_bytes, status_.savings, restore_needs_};
}

AgentStatus Suspender::status() {
  MutexLock lock(status_mutex_);
  AgentStatus status = status_;
  lock.unlock();
  for (const auto& [gpu, bytes] : private_bytes_by_gpu())
    status.regions.push_back({gpu->uuid(), bytes});
  status.unmanaged = unmanaged_kinds_of_memory();
  status.obstacle = obstacle_to_suspension().value_or("");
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
  if (state_.stage >= Stage::parked && !state_after(request.step, state_)) {
    const bool is_off = driver_has_this_process(ProcessState::checkpointed);
    publish_state({is_off ? Stage::checkpointed : Stage::parked, state_.wake});
  }
  const MemberState next = destination_of(request.step);
  switch (request.step) {
    case Step::close:
      close_gate_for_suspension();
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
    case Step::checkpoint:
      checkpoint(request);
      break;
    case Step::restore:
      driver_restore(getpid(), {});
      publish_state(next);
      unlock_this_process();
      break;
    case Step::wake:
      wake();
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
      throw Error(Errc::refused, std::to_string(getpid()), "only the keeper may ask for that step");
  }
  publish_state(next);
}

void Suspender::limit_termination_while_held() {
  const MutexLock lock(step_mutex_);
  if (state_.stage == Stage::held) limit_termination();
}

void Suspender::drain(const Deadline& deadline) {
  try {
    await_empty_gate(deadline);
    refuse_obstacles();
    await_all_gpu_work(deadline);
  } catch (const Error& error) {
    if (error.code() != Errc::timed_out) throw;
    throw Error(Errc::timed_out, std::to_string(getpid()),
                text("timed out while waiting for {}", error.subject()),
                "It is still running. Try again with a longer timeout.");
  }
}

void Suspender::require_quiet(const Deadline& deadline) {
  const MutexLock lock(step_mutex_);
  if (exiting_ || process_exiting()) return;
  close_gate_for_suspension();
  const auto failure = failure_of([&] { drain(deadline); });
  open_gate();
  if (failure) std::rethrow_exception(failure);
}

std::uint64_t Suspender::survey(const Deadline& deadline) {
  const MutexLock lock(step_mutex_);
  std::ignore = destination_of(Step::save);
  std::uint64_t bytes = 0;
  for (const auto& [gpu, mappings] : mappings_to_save())
    bytes += images_.try_emplace(gpu, *gpu).first->second.survey(mappings, deadline);
  return bytes;
}

void Suspender::save_and_evacuate(const AgentRequest& request, const std::string& spill,
                                  const std::function<void()>& freed) {
  const MutexLock lock(step_mutex_);
  const MemberState next = destination_of(Step::save_and_evacuate);
  keep_copy_ = request.keep_copy;
  std::uint64_t copied = 0;
  const auto failure = failure_of([&] {
    step_mutex_.assume_held();
    for (const auto& [gpu, mappings] : mappings_to_save()) {
      Image& image = images_.try_emplace(gpu, *gpu).first->second;
      try {
        copied += image.save_and_evacuate(mappings, request.folder, freed);
      } catch (const OutOfMemory&) {
        if (spill.empty() || image.has_mappings()) throw;
        copied += image.save_and_evacuate(mappings, spill, freed);
      }
    }
  });
  if (!failure ||
      std::ranges::any_of(images_, [](const auto& image) { return image.second.has_mappings(); })) {
    publish_stored_bytes();
    publish_copied_bytes(copied);
    publish_state(next);
  }
  if (failure) std::rethrow_exception(failure);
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
  const ProcessHandle self(getpid());
  checkpoint_this_process(request.timeout_ms);
  try {
    BytesByUuid needs =
        room_needed(std::array{Checkpointed{footprint, self.private_bytes()}}, {}, usage);
    const MutexLock lock(status_mutex_);
    restore_needs_ = std::move(needs);
  } catch (...) {
    // The checkpoint stands, and without those needs only a command can restore it safely.
    publish_state({Stage::checkpointed, WakeRule::on_command});
    throw;
  }
}

std::map<Device*, std::vector<Mapping>> Suspender::mappings_to_save() {
  std::map<Device*, std::vector<Mapping>> by_gpu;
  for (Mapping& mapping : parkable_mappings()) by_gpu[mapping.device].push_back(std::move(mapping));
  std::erase_if(images_, [&](const auto& image) { return !by_gpu.contains(image.first); });
  return by_gpu;
}

void Suspender::save(const AgentRequest& request, const Deadline& deadline) {
  keep_copy_ = false;
  std::uint64_t copied = 0;
  for (auto& [gpu, mappings] : mappings_to_save()) {
    copied += images_.try_emplace(gpu, *gpu).first->second.save(std::move(mappings), request.folder,
                                                                deadline);
  }
  keep_copy_ = request.keep_copy;
  publish_stored_bytes();
  publish_copied_bytes(copied);
}

void Suspender::wake() {
  unlock_this_process();
  auto private_bytes = private_bytes_by_gpu();
  std::uint64_t copied = 0;
  for (auto next = images_.begin(); next != images_.end(); ++next) {
    Device& gpu = *next->first;
    const std::uint64_t needed = private_bytes[&gpu];
    const auto undo = [&]() REQUIRES(step_mutex_) {
      std::for_each(images_.begin(), next, [](auto& woken) { woken.second.evacuate(); });
    };
    try {
      // One that was asleep gets its room piece by piece.
      if (state_.wake == WakeRule::on_command && needed > gpu.memory().free)
        throw OutOfMemory(gpu.name(), needed, 0);
      copied += next->second.wake();
    } catch (const OutOfMemory&) {
      undo();
      throw no_room_to_resume(gpu.name(), needed, gpu.memory().free);
    } catch (...) {
      undo();
      throw;
    }
  }
  publish_copied_bytes(copied);
}

void Suspender::release() noexcept {
  if (state_.stage == Stage::running) return;
  for (auto& [gpu, image] : images_) image.finish();
  leave_termination_alone();
  publish_state({});
  open_gate();
}

void Suspender::release_unless_parked() noexcept {
  const MutexLock lock(step_mutex_);
  if (exiting_ || state_.stage >= Stage::parked) return;
  release();
  for (auto& [gpu, image] : images_) {
    if (!keep_copy_) image.drop_copy();
  }
  publish_stored_bytes();
}

}  // namespace vramp::detail
