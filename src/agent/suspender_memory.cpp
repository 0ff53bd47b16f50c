// How the Suspender moves the process's own memory off each GPU, and back.

#include <algorithm>
#include <utility>

#include "agent/suspender.hpp"
#include "base/failure.hpp"
#include "program/program.hpp"
#include "program/share_suspension.hpp"
#include "suspend/coordinator.hpp"

namespace vramp::detail {

void Suspender::publish_stored_bytes() {
  const MutexLock lock(status_mutex_);
  status_.host_bytes = status_.disk_bytes = 0;
  status_.folder.clear();
  status_.savings = {};
  for (const auto& [gpu, image] : images_) {
    const CopyStore::Room room = image.room();
    status_.host_bytes += room.in_memory;
    status_.disk_bytes += room.on_disk;
    if (!room.folder.empty()) status_.folder = room.folder;
    status_.savings.add(image.savings());
  }
}

void Suspender::publish_copied_bytes(std::uint64_t bytes) {
  const MutexLock lock(status_mutex_);
  status_.copied_bytes = bytes;
}

void Suspender::tell_workers(bool is_wanted) noexcept {
  for (auto& [gpu, image] : images_) {
    if (!is_wanted || failure_of([&, &one = image] { one.offer_to_worker(); }))
      image.leave_worker();
  }
}

Suspender::Selection Suspender::select(const std::optional<GpuBytes>& may_stay,
                                       const Deadline& deadline, SavePurpose purpose) {
  const MutexLock lock(step_mutex_);
  std::ignore = destination_of(Step::save_and_evacuate);
  std::map<Device*, std::vector<Mapping>> by_gpu;
  std::map<Device*, std::uint64_t> parkable;
  for (Mapping& mapping : parkable_mappings()) {
    parkable[mapping.device] += mapping.private_bytes();
    by_gpu[mapping.device].push_back(std::move(mapping));
  }
  std::erase_if(images_, [&](const auto& image) { return !by_gpu.contains(image.first); });

  Selection selection;
  for (const auto& [gpu, held] : keeps_context_ ? unshared_bytes() : held_bytes()) {
    std::optional<std::uint64_t> bytes;
    if (may_stay) {
      const auto most = static_cast<std::size_t>(std::max(0L, bytes_on(*may_stay, gpu->uuid())));
      bytes = std::max(held.own - held.evacuated, most) - most;
      if (held.own > parkable[gpu] + most) selection.is_enough = false;
    }
    if (!by_gpu.contains(gpu)) continue;
    Image& image = images_.try_emplace(gpu, *gpu).first->second;
    selection.copy_bytes += image.select(std::move(by_gpu[gpu]), bytes, deadline, purpose);
  }
  return selection;
}

void Suspender::save_and_evacuate(const AgentRequest& request, const std::string& spill,
                                  const std::function<void()>& freed) {
  const MutexLock lock(step_mutex_);
  const MemberState next = destination_of(request.step);
  save_in_pieces(request, spill, freed);
  publish_state(next);
  tell_workers(true);
}

void Suspender::save_in_pieces(const AgentRequest& request, const std::string& spill,
                               const std::function<void()>& freed) {
  keep_copy_ = request.keep_copy || (keep_copy_ && is_away(state_.stage));
  std::uint64_t copied = 0;
  const auto failure = failure_of([&] {
    step_mutex_.assume_held();
    for (auto& [gpu, image] : images_) {
      try {
        copied += image.save_and_evacuate({request.folder, keep_copy_}, freed);
      } catch (const OutOfMemory&) {
        if (spill.empty()) throw;
        copied += image.save_and_evacuate({spill}, freed);
      }
    }
  });
  publish_stored_bytes();
  publish_copied_bytes(copied);
  is_all_saved_ = !failure && request.step == Step::save_and_evacuate;
  if (!failure) return;
  if (std::ranges::any_of(images_, [](const auto& image) { return image.second.has_saved(); }))
    publish_state({Stage::partly_parked, WakeRule::on_call});
  std::rethrow_exception(failure);
}

void Suspender::save(const AgentRequest& request, const Deadline& deadline) {
  keep_copy_ = false;
  std::uint64_t copied = 0;
  for (auto& [gpu, image] : images_)
    copied += image.save({request.folder, request.keep_copy}, deadline);
  is_all_saved_ = true;
  keep_copy_ = request.keep_copy;
  publish_stored_bytes();
  publish_copied_bytes(copied);
}

std::vector<WakePlan> Suspender::plan_wakes() {
  const MutexLock lock(step_mutex_);
  std::vector<WakePlan> plans;
  for (auto& [gpu, image] : images_) {
    if (WakePlan plan = image.plan_wake(); !plan.pieces.empty()) plans.push_back(std::move(plan));
  }
  return plans;
}

void Suspender::take_filled(const std::string& uuid, std::vector<Descriptor> filled) {
  const MutexLock lock(step_mutex_);
  std::ignore = destination_of(Step::restore);
  const auto image =
      std::ranges::find(images_, uuid, [](const auto& one) { return one.first->uuid(); });
  if (image != images_.end()) image->second.take_filled(std::move(filled));
}

void Suspender::wake_images() {
  std::uint64_t copied = 0;
  for (auto next = images_.begin(); next != images_.end(); ++next) {
    Device& gpu = *next->first;
    const std::uint64_t needed = next->second.saved_bytes();
    const auto undo = [&]() REQUIRES(step_mutex_) {
      std::for_each(images_.begin(), next, [](auto& woken) { woken.second.evacuate(); });
    };
    try {
      // One that was asleep gets its room piece by piece.
      if (state_.wake == WakeRule::on_command && !next->second.has_begun_waking() &&
          needed > gpu.memory().free)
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

}  // namespace vramp::detail
