#include "transfer/staging_ring.hpp"

#include "base/cpu_cache.hpp"

namespace vramp::detail {
namespace {

// Uploads slow down once their slots outgrow the last-level cache. Downloads need more, since a
// worker takes a whole chunk of one.
constexpr std::size_t kUploadSlots = 5;
constexpr std::size_t kDownloadSlots = 8;

/// Where `task` goes in a slot that is filled up to `end`, last with what ends at `device_end`.
std::size_t place_after(std::size_t end, const std::byte* device_end, const Task& task) {
  return task.on_device().data() == device_end ? end : round_up(end, 256);
}

}  // namespace

StagingRing::StagingRing(StreamPool& streams, FairQueue& queue, std::size_t workers,
                         std::size_t slot_bytes, Divert divert)
    : queue_(queue), workers_(workers), slot_bytes_(slot_bytes), divert_(std::move(divert)) {
  for (const Direction direction : {Direction::upload, Direction::download}) {
    Way& one = way(direction);
    one.slots = make_slots(streams, direction == Direction::upload ? kUploadSlots : kDownloadSlots,
                           slot_bytes);
    for (Slot& slot : one.slots) one.passages.push_back({&slot, direction});
    for (Passage& passage : one.passages) one.vacant.push_back(&passage);
  }
}

void StagingRing::serve() {
  MutexLock lock(mutex_);
  while (!closed_) {
    if (!admit_tasks() && !await_oldest_copy() && !exchange_part()) {
      work_arrived_.wait(lock);
    }
  }
}

void StagingRing::wake() {
  const MutexLock lock(mutex_);
  work_arrived_.notify_one();
}

void StagingRing::close() {
  const MutexLock lock(mutex_);
  closed_ = true;
  work_arrived_.notify_all();
}

bool StagingRing::admit_tasks() {
  std::size_t end = 0;
  const std::byte* device_end = nullptr;
  const std::vector<Task> tasks = queue_.try_pop_run([&](const Task& task) REQUIRES(mutex_) {
    const std::size_t new_end = place_after(end, device_end, task) + task.on_device().size();
    if (way(task.direction()).vacant.empty() || new_end > slot_bytes_) return false;
    end = new_end;
    device_end = task.on_device().data() + task.on_device().size();
    return true;
  });
  if (tasks.empty()) return false;

  auto& vacant = way(tasks.front().direction()).vacant;
  Passage& passage = *vacant.back();
  vacant.pop_back();
  if (!vacant.empty() && !queue_.empty()) work_arrived_.notify_one();
  {
    const MutexUnlock unlocked(mutex_);
    stage(*passage.slot, tasks);
  }
  if (passage.direction == Direction::upload) {
    begin_exchange(passage);
  } else {
    begin_copies(passage);
  }
  return true;
}

void StagingRing::stage(Slot& slot, std::span<const Task> tasks) {
  std::size_t end = 0;
  const std::byte* device_end = nullptr;
  for (const Task& task : tasks) {
    const std::size_t at = place_after(end, device_end, task);
    end = at + task.on_device().size();
    device_end = task.on_device().data() + task.on_device().size();
    auto failure = failure_of([&] {
      if (divert_(task)) return;
      slot.memory();
      slot.hold(task, at);
    });
    if (failure) task.fail(std::move(failure));
  }
}

bool StagingRing::await_oldest_copy() {
  // Not sooner, since it costs a worker; not later, or all would run dry together.
  if (parts_untaken_ >= workers_) return false;
  for (Way& one : ways_) {
    if (one.awaited || one.copying.empty()) continue;
    Passage& passage = *one.copying.front();
    one.copying.pop_front();
    one.awaited = true;
    if (parts_untaken_ > 0) work_arrived_.notify_one();
    {
      const MutexUnlock unlocked(mutex_);
      passage.slot->await_copies();
    }
    one.awaited = false;
    if (passage.direction == Direction::upload) {
      vacate(passage);
    } else {
      begin_exchange(passage);
    }
    return true;
  }
  return false;
}

bool StagingRing::exchange_part() {
  if (exchanging_.empty()) return false;
  Passage& passage = *exchanging_.front();
  const Slot::Held& held = passage.slot->held()[passage.next_task];
  const std::size_t from = passage.next_byte;
  const auto staged = passage.slot->memory().subspan(held.at + from, held.task.part_at(from));
  --parts_untaken_;
  passage.next_byte += staged.size();
  if (passage.next_byte == held.task.on_device().size()) {
    passage.next_byte = 0;
    if (++passage.next_task == passage.slot->held().size()) exchanging_.pop_front();
  }

  {
    const MutexUnlock unlocked(mutex_);
    if (Job& job = *held.task.job; !job.failed()) {
      if (auto failure = failure_of([&] { held.task.exchange(staged, from); }))
        job.fail(std::move(failure));
      // No later bytes will push these out of this core's cache, where the GPU reads them slowly.
      if (passage.direction == Direction::upload && queue_.empty()) demote_from_core(staged);
    }
  }
  if (--passage.parts_unfinished > 0) return true;
  if (passage.direction == Direction::upload) {
    begin_copies(passage);
  } else {
    vacate(passage);
  }
  return true;
}

void StagingRing::begin_exchange(Passage& passage) {
  std::size_t parts = 0;
  for (const Slot::Held& held : passage.slot->held()) {
    for (std::size_t from = 0; from < held.task.on_device().size(); ++parts) {
      from += held.task.part_at(from);
    }
  }
  if (parts == 0) {
    vacate(passage);
    return;
  }
  passage.next_task = 0;
  passage.parts_unfinished = parts;
  parts_untaken_ += parts;
  exchanging_.push_back(&passage);
  if (parts > 1) work_arrived_.notify_all();
}

void StagingRing::begin_copies(Passage& passage) {
  {
    const MutexUnlock unlocked(mutex_);
    passage.slot->start_copies();
  }
  way(passage.direction).copying.push_back(&passage);
}

void StagingRing::vacate(Passage& passage) {
  passage.slot->settle();
  way(passage.direction).vacant.push_back(&passage);
}

}  // namespace vramp::detail
