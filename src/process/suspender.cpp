#include "process/suspender.hpp"

#include <cxxabi.h>
#include <unistd.h>

#include <algorithm>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/checkpoint_driver.hpp"
#include "device/discovery.hpp"
#include "device/interception.hpp"
#include "process/footprint.hpp"
#include "process/obstacles.hpp"
#include "process/termination.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {
namespace {

bool starts_from(Step step, Stage stage) {
  switch (step) {
    case Step::hold:
      return stage == Stage::running;
    case Step::save:
      return stage == Stage::held;
    case Step::evacuate:
      return stage == Stage::saved;
    case Step::checkpoint:
    case Step::restore:
    case Step::wake:
    case Step::detain:
      return stage == Stage::parked;
    case Step::release:
      return stage != Stage::parked;
    default:
      return false;
  }
}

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
  for (const Mapping& mapping : usable_mappings())
    sums[mapping.device] += mapping.shared ? 0 : mapping.addresses.size();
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
    if (!replacing) of_this_process().meet_exit();
  };
  if (abi::__cxa_atexit(handler, nullptr, &handler_group) == 0) return;
  throw Error(Errc::not_found, std::to_string(getpid()), text("process {} is exiting", getpid()));
}

void Suspender::meet_exit() noexcept {
  turn_this_thread_away();
  exiting_ = true;  // First, since a wake that waits for room has the mutex.
  const std::scoped_lock lock(step_mutex_);
  if (status_.stage != Stage::parked) release();
}

template <class Change>
void Suspender::publish(Change change) {
  const std::scoped_lock lock(status_mutex_);
  change(status_);
}

void Suspender::publish_stored_bytes() {
  std::uint64_t bytes = 0;
  for (const auto& [gpu, image] : images_) bytes += image.stored_bytes();
  publish([&](AgentStatus& status) { status.stored_bytes = bytes; });
}

AgentStatus Suspender::status() {
  std::unique_lock lock(status_mutex_);
  AgentStatus status = status_;
  lock.unlock();
  for (const auto& [gpu, bytes] : private_bytes_by_gpu())
    status.regions.push_back({gpu->uuid(), bytes});
  status.unmanaged = unmanaged_kinds_of_memory();
  status.obstacle = obstacle_to_suspension().value_or("");
  return status;
}

void Suspender::take(const AgentRequest& request, const Deadline& deadline) {
  const std::scoped_lock lock(step_mutex_);
  const std::string pid = std::to_string(getpid());
  if (exiting_) throw Error(Errc::not_found, pid, text("process {} is exiting", pid));
  if (!starts_from(request.step, status_.stage))
    throw Error(Errc::refused, pid, text("process {} is not in the state for that", pid));
  switch (request.step) {
    case Step::hold:
      hold(deadline);
      limit_termination();
      break;
    case Step::detain:
      if (status_.is_asleep != 0) limit_termination();
      publish([](AgentStatus& status) { status.is_asleep = 0; });
      break;
    case Step::save:
      save(request, deadline);
      break;
    case Step::evacuate:
      publish([](AgentStatus& status) { status.stage = Stage::parked; });
      for (auto& [gpu, image] : images_) image.evacuate();
      break;
    case Step::checkpoint:
      checkpoint_this_process(request.timeout_ms);
      publish([&](AgentStatus& /*status*/) { is_checkpointed_ = true; });
      break;
    case Step::restore:
      driver_restore(getpid(), {});
      publish([&](AgentStatus& /*status*/) { is_checkpointed_ = false; });
      unlock_this_process();
      break;
    case Step::wake:
      wake();
      break;
    default:
      release();
  }
}

void Suspender::quieten(const Deadline& deadline) {
  refuse_obstacles();
  survey_gpus();  // Later, a thread at the gate could be in the middle of it.
  try {
    close_gate(deadline);
    refuse_obstacles();
    await_all_gpu_work(deadline);
  } catch (const Error& error) {
    open_gate();
    if (error.code() != Errc::timed_out) throw;
    throw Error(Errc::timed_out, std::to_string(getpid()),
                text("timed out while waiting for {}", error.subject()),
                "It is still running. Try again with a longer timeout.");
  } catch (...) {
    open_gate();
    throw;
  }
}

void Suspender::hold(const Deadline& deadline) {
  prepare_for_exit();
  quieten(deadline);
  failure_of(release_freed_memory);
  publish([](AgentStatus& status) { status.stage = Stage::held; });
}

void Suspender::require_quiet(const Deadline& deadline) {
  const std::scoped_lock lock(step_mutex_);
  if (exiting_ || process_exiting()) return;
  prepare_for_exit();
  quieten(deadline);
  open_gate();
}

void Suspender::hold_for_sleep(const Deadline& deadline) {
  const std::scoped_lock lock(step_mutex_);
  if (exiting_) throw Error(Errc::not_found, std::to_string(getpid()), "the process is exiting");
  hold(deadline);
}

void Suspender::fall_asleep(const AgentRequest& request, const std::function<void()>& freed) {
  const std::scoped_lock lock(step_mutex_);
  if (status_.stage != Stage::held)
    throw Error(Errc::refused, std::to_string(getpid()), "the process is not held");
  keep_copy_ = request.keep_copy != 0;
  std::uint64_t copied = 0;
  const auto failure = failure_of([&] {
    for (auto& [gpu, mappings] : mappings_to_save())
      copied += images_.try_emplace(gpu, *gpu).first->second.depart(std::move(mappings),
                                                                    request.folder, freed);
  });
  if (!failure ||
      std::ranges::any_of(images_, [](const auto& image) { return image.second.has_mappings(); })) {
    publish([&](AgentStatus& status) {
      status.stage = Stage::parked;
      status.is_asleep = 1;
      status.copied_bytes = copied;
      status.folder = request.folder;
    });
    publish_stored_bytes();
  }
  if (failure) std::rethrow_exception(failure);
}

Suspender::Whereabouts Suspender::whereabouts() {
  const std::scoped_lock lock(status_mutex_);
  return {is_checkpointed_ ? Stage::checkpointed : status_.stage, status_.is_asleep != 0,
          !status_.folder.empty(), status_.stored_bytes};
}

std::map<Device*, std::vector<Mapping>> Suspender::mappings_to_save() {
  std::map<Device*, std::vector<Mapping>> by_gpu;
  for (Mapping& mapping : usable_mappings()) by_gpu[mapping.device].push_back(std::move(mapping));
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
  keep_copy_ = request.keep_copy != 0;
  publish_stored_bytes();
  publish([&](AgentStatus& status) {
    status.stage = Stage::saved;
    status.copied_bytes = copied;
    status.folder = request.folder;
  });
}

void Suspender::wake() {
  unlock_this_process();
  publish([&](AgentStatus& /*status*/) { is_checkpointed_ = false; });
  auto private_bytes = private_bytes_by_gpu();
  std::uint64_t copied = 0;
  for (auto next = images_.begin(); next != images_.end(); ++next) {
    Device& gpu = *next->first;
    const std::uint64_t needed = private_bytes[&gpu];
    const auto undo = [&] {
      std::for_each(images_.begin(), next, [](auto& woken) { woken.second.evacuate(); });
    };
    try {
      // One that was asleep gets its room piece by piece.
      if (status_.is_asleep == 0 && needed > gpu.memory().free)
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
  publish([&](AgentStatus& status) {
    status.stage = Stage::saved;
    status.copied_bytes = copied;
  });
}

void Suspender::release() noexcept {
  if (status_.stage == Stage::running) return;
  for (auto& [gpu, image] : images_) image.finish();
  leave_termination_alone();
  publish([](AgentStatus& status) {
    status.stage = Stage::running;
    status.is_asleep = 0;
  });
  open_gate();
}

void Suspender::settle() noexcept {
  const std::scoped_lock lock(step_mutex_);
  if (exiting_ || status_.stage == Stage::parked) return;
  release();
  if (!keep_copy_) images_.clear();
  publish_stored_bytes();
}

}  // namespace vramp::detail
