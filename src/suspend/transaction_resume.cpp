// How a Transaction finds room for its family, and resumes it.

#include <algorithm>
#include <thread>
#include <utility>

#include "base/stopwatch.hpp"
#include "base/text.hpp"
#include "scheduler/policy.hpp"
#include "suspend/transaction.hpp"

namespace vramp::detail {

SuspensionReport Transaction::resume(std::chrono::milliseconds wait) {
  for (const auto start = Deadline::Clock::now();;
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    deadline_.check("room on the GPU");
    try {
      secure_room(wait - time_since(start));
      Coordinator coordinator(Operation::resume, Stage::running, states());
      drive_in_parallel(coordinator, [&](const auto& order) { return begin_resume_step(order); });
      break;
    } catch (const OutOfMemory&) {
      locks_ = {};
      room_.reset();
      if (time_since(start) >= wait) throw;
    }
  }
  unenroll();
  return report_;
}

/// The keeper suspends others for it, if need be. It keeps the room until this object goes.
void Transaction::claim_room(const BytesByUuid& needed, std::span<const Checkpointed> waiting,
                             std::chrono::milliseconds wait) {
  Want want{.patience_ms = std::clamp<std::int64_t>(wait.count(), 2 * kLeastRunMs, kLargestSize)};
  for (const auto& [uuid, bytes] : parked_regions())
    want.bytes[uuid] = static_cast<std::int64_t>(bytes);
  for (const Checkpointed& process : waiting) {
    for (const Footprint::OnGpu& gpu : process.footprint.gpus)
      want.bytes[gpu.uuid] += static_cast<std::int64_t>(gpu.bytes);
  }
  for (const auto& [uuid, bytes] : needed)
    want.margin[uuid] = static_cast<std::int64_t>(bytes) - want.bytes[uuid];
  room_.reset();
  if (total_of(want.bytes) <= 0) return;
  try {
    room_ = RoomClaim::for_one_off(text("resuming process {}", root_.pid()), std::move(want),
                                   deadline_);
  } catch (const OutOfMemory& full) {
    throw no_room_from_keeper(full.subject(), full.needed(), full.available(), kStillSuspended);
  } catch (const Error& error) {
    // A keeper of the first release, for one, must not strand a process. NVML shows the room too.
    if (error.code() != Errc::keeper_failure) throw;
    report_.notes = {"the keeper could not be used, so the resume went by the GPU's free memory"};
  }
}

/// Returns with the GPUs' locks, and with room for the whole family.
void Transaction::secure_room(std::chrono::milliseconds wait) {
  const BytesByUuid parked = parked_regions();
  std::vector<Checkpointed> waiting;
  for (const Member& member : family_) {
    if (member.stage() != Stage::checkpointed || !member.process().handle().alive()) continue;
    const bool is_recorded = footprints_.load<Footprint>(member.process().handle()).has_value();
    if (!is_recorded && !has_checkpointed_this_process() && has_unreadable_gpu(gpu_usage()))
      throw may_use_unreadable_gpu(member.pid(), kStillSuspended);
    waiting.push_back(checkpointed(member));
  }
  // A lone agent that has its context sees the room by itself, and sooner.
  const bool ask_nvml = !waiting.empty() || (family_.size() > 1 && !parked.empty());
  const BytesByUuid needed = ask_nvml ? room_needed(waiting, parked, gpu_usage()) : parked;
  claim_room(needed, waiting, wait);
  for (const auto& [uuid, bytes] : needed) gpus_.insert(uuid);
  locks_.hold({.gpus = true}, {}, gpus_, deadline_);
  if (ask_nvml) require_room(needed, gpu_usage());
}

OrderUnderWay Transaction::begin_resume_step(const Coordinator::Order& order) {
  const Transition& row = *order.transition;
  const Member& member = family_[order.member];
  locks_.hold(row.locks, {}, gpus_, deadline_);
  const std::uint64_t by_driver =
      row.step == Step::restore ? checkpointed(member).footprint.gpu_bytes() : 0;
  const std::uint64_t shared = row.step == Step::wake ? member.detached_bytes() : 0;
  return begin(order, {row.step}, [this, &row, &member, by_driver, shared] {
    report_.bytes += by_driver + shared;
    report_.driver_bytes += by_driver;
    if (row.step == Step::release && row.from == Stage::saved) count_regions(member);
  });
}

}  // namespace vramp::detail
