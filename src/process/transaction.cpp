#include "process/transaction.hpp"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>

#include "base/failure.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "process/notes.hpp"
#include "process/obstacles.hpp"
#include "process/roster.hpp"
#include "process/usage_elsewhere.hpp"
#include "scheduler/policy.hpp"
#include "transfer/source_file.hpp"

namespace vramp::detail {
namespace {

using Clock = Deadline::Clock;

std::chrono::milliseconds since(Clock::time_point start) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
}

void require_agent(const Member& member) {
  if (member.agent() != nullptr) return;
  throw Error(Errc::refused, std::to_string(member.pid()),
              text("process {} {}, and the driver alone can neither park in a folder nor keep a "
                   "context or a copy",
                   member.pid(), why_without_agent(member)),
              "Leave those options out, or start it with `vramp run`.");
}

/// Nothing tells which GPU it uses, and a restore there could not be checked for room.
Error may_use_unreadable_gpu(const Member& member, std::string_view advice) {
  return {Errc::refused, std::to_string(member.pid()),
          text("process {} may be on a GPU whose free memory NVML may not read", member.pid()),
          text("{} See what `nvidia-smi` says.", advice)};
}

/// Throws unless the room for its restore can be checked, on every GPU that it is known to use.
void require_readable_gpus(const Member& member, std::span<const GpuUsage> usage) {
  const auto regions =
      member.agent() != nullptr ? member.agent()->regions : std::vector<BytesOnGpu>();
  for (const auto& [uuid, bytes] : regions) require_readable(uuid, usage);
  const bool is_listed = std::ranges::any_of(
      usage, [&](const GpuUsage& gpu) { return gpu.bytes_by_process.contains(member.pid()); });
  if (regions.empty() && !is_listed && has_unreadable_gpu(usage) && has_cuda_context(member.pid()))
    throw may_use_unreadable_gpu(member, "Nothing has changed.");
}

}  // namespace

Transaction::Transaction(pid_t pid, Deadline deadline)
    : root_(pid),
      deadline_(std::move(deadline)),
      directory_(KeeperDirectory::create(keeper_directory_setting())),
      footprints_(directory_.footprints()),
      turns_(directory_),
      family_(cuda_family(pid, &turns_, deadline_)) {
  require_cuda(pid, family_);
  for (const Member& member : family_) {
    report_.pids.push_back(member.pid());
    if (member.state() <= ProcessState::checkpointed || member.state() == ProcessState::parked)
      continue;
    throw Error(Errc::refused, std::to_string(member.pid()),
                text("the driver gives the state of process {} as {}", member.pid(),
                     to_string(member.state())));
  }
}

SuspensionReport Transaction::suspend(const SuspendOptions& options) {
  std::vector<Stage> before;
  before.reserve(family_.size());
  for (const Member& member : family_) before.push_back(member.stage());
  Turns gpus(directory_);
  try {
    hold(options);
    leave_gpus(options, gpus);
    for (Member& member : family_) report_.changed = member.detain() || report_.changed;
  } catch (Error& error) {
    if (!roll_back(before, gpus))
      error.add_context("part of it stays suspended until it is resumed");
    throw;
  } catch (...) {
    roll_back(before, gpus);
    throw;
  }
  const bool checkpointed = std::any_of(family_.begin(), family_.end(), [](const Member& member) {
    return member.stage() == Stage::checkpointed;
  });
  report_.state = checkpointed ? ProcessState::checkpointed : ProcessState::parked;
  return report_;
}

void Transaction::hold(const SuspendOptions& options) {
  const AgentRequest save{Step::save, 0, existing_folder(options.to),
                          static_cast<std::uint8_t>(options.keep_copy)};
  for (const Member& member : family_) {
    std::ranges::copy(notes_about(member, save.folder, options.keep_context),
                      std::back_inserter(report_.notes));
    if (member.stage() == Stage::checkpointed) continue;
    if (member.process().handle().alive()) refuse_ties_to_peers(member.process().handle());
    if (!member.obstacle().empty()) throw obstructed(member.pid(), member.obstacle());
    if (!save.folder.empty() || options.keep_context || options.keep_copy) require_agent(member);
  }
  const auto start = Clock::now();
  for (Member& member : family_) {
    if (member.stage() != Stage::running) continue;
    deadline_.check("the processes to be held");
    advance_one(member, {Step::hold, (options.timeout - since(start)).count()}, turns_);
  }
  // They are held, so what this finds stays true.
  for (const Member& member : family_) {
    if (member.stage() != Stage::held || !member.process().handle().alive()) continue;
    refuse_ties_to_peers(member.process().handle());
    if (member.agent() == nullptr) refuse_shared_regions(member.process().handle());
  }
  Turns host(directory_);  // Or two suspensions could each count on the same room.
  if (save.folder.empty()) host.take_host(deadline_);
  advance(Stage::held, save, host, [&](const Member& member) { count_regions(member); });
}

void Transaction::leave_gpus(const SuspendOptions& options, Turns& gpus) {
  // Each, so that it is not lost from sight if its parent ends.
  enroll_while_suspended(directory_, root_.handle());
  for (const Member& member : family_)
    enroll_while_suspended(directory_, member.process().handle());
  // The GPUs' turns keep the room for a roll-back.
  BytesByUuid used = regions_from(Stage::saved);
  if (!options.keep_context) {
    const std::vector<GpuUsage> usage = gpu_usage();
    for (const Member& member : family_) {
      if (member.stage() != Stage::checkpointed) require_readable_gpus(member, usage);
    }
    for (const GpuUsage& gpu : usage) {
      for (const Member& member : family_) {
        if (gpu.bytes_by_process.contains(member.pid())) used.try_emplace(gpu.uuid);
      }
    }
  }
  for (const auto& [uuid, bytes] : used) gpus.take_gpu(uuid, deadline_);
  advance(Stage::saved, {Step::evacuate}, gpus);
  if (options.keep_context) return;

  record_footprints(used);
  advance(Stage::parked, {Step::checkpoint, options.timeout.count()}, gpus);
}

void Transaction::record_footprints(const BytesByUuid& parked) {
  const std::vector<GpuUsage> usage = gpu_usage();
  for (const Member& member : family_) {
    if (member.stage() != Stage::parked) continue;
    const Footprint footprint = Footprint::measure(member.process().handle(), usage, parked);
    report_.bytes += footprint.gpu_bytes();
    report_.driver_bytes += footprint.gpu_bytes();
    require_host_room(member.pid(), report_.driver_bytes);
    footprints_.save(member.process().handle(), footprint);
  }
  deadline_.check("the checkpoint");
}

/// Takes each back to where it was, as far as that is safe. Returns whether that was all of them.
bool Transaction::roll_back(std::span<const Stage> before, const Turns& gpus) noexcept {
  bool whole = true;
  for (std::size_t i = 0; i < family_.size(); ++i) {
    Member& member = family_[i];
    const auto undo = [&](Stage from, Step step) {
      if (member.stage() == from && from > before[i]) member.take({step}, {}, gpus.descriptor());
    };
    const auto failure = failure_of([&] {
      if (before[i] == Stage::checkpointed) return;
      if (member.stage() == Stage::checkpointed) {
        const std::vector<GpuUsage> usage = gpu_usage();
        require_room(room_needed(std::array{checkpointed(member)}, {}, usage), usage);
      }
      undo(Stage::checkpointed, Step::restore);
      footprints_.remove(member.process().handle());
      undo(Stage::parked, Step::wake);
      if (before[i] != Stage::running) return;
      undo(Stage::saved, Step::release);
      undo(Stage::held, Step::release);
    });
    whole = whole && (!failure || !member.process().handle().alive());
  }
  if (whole &&
      std::all_of(before.begin(), before.end(), [](Stage one) { return one == Stage::running; }))
    failure_of([&] { unenroll(); });
  return whole;
}

SuspensionReport Transaction::resume(std::chrono::milliseconds wait) {
  for (const auto start = Clock::now();;
       std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
    deadline_.check("room on the GPU");
    try {
      Turns gpus(directory_);
      return_to_gpus(gpus, wait - since(start));
      break;
    } catch (const OutOfMemory&) {
      room_.reset();
      if (since(start) >= wait) throw;
    }
  }
  advance(Stage::saved, {Step::release}, turns_,
          [&](const Member& member) { count_regions(member); });
  advance(Stage::held, {Step::release}, turns_);
  unenroll();
  return report_;
}

void Transaction::unenroll() const {
  unenroll_if_only_suspended(directory_, root_.handle());
  for (const Member& member : family_)
    unenroll_if_only_suspended(directory_, member.process().handle());
}

/// The keeper suspends others for it, if need be. It keeps the room until this object goes.
void Transaction::claim_room(const BytesByUuid& needed, std::span<const Checkpointed> waiting,
                             std::chrono::milliseconds wait) {
  Want want{.patience_ms = std::clamp<std::int64_t>(wait.count(), 2 * kLeastRunMs, kLargestSize)};
  for (const auto& [uuid, bytes] : regions_from(Stage::parked))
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
  }
}

void Transaction::return_to_gpus(Turns& gpus, std::chrono::milliseconds wait) {
  const BytesByUuid parked = regions_from(Stage::parked);
  std::vector<Checkpointed> waiting;
  for (const Member& member : family_) {
    if (member.stage() != Stage::checkpointed || !member.process().handle().alive()) continue;
    const bool is_recorded = footprints_.load<Footprint>(member.process().handle()).has_value();
    if (!is_recorded && !has_checkpointed_this_process() && has_unreadable_gpu(gpu_usage()))
      throw may_use_unreadable_gpu(member, kStillSuspended);
    waiting.push_back(checkpointed(member));
  }
  // A lone agent that has its context sees the room by itself, and sooner.
  const bool ask_nvml = !waiting.empty() || (family_.size() > 1 && !parked.empty());
  const BytesByUuid needed = ask_nvml ? room_needed(waiting, parked, gpu_usage()) : parked;
  claim_room(needed, waiting, wait);
  for (const auto& [uuid, bytes] : needed) gpus.take_gpu(uuid, deadline_);
  if (ask_nvml) require_room(needed, gpu_usage());

  advance(Stage::checkpointed, {Step::restore}, gpus, [&](const Member& member) {
    const std::uint64_t bytes = checkpointed(member).footprint.gpu_bytes();
    report_.bytes += bytes;
    report_.driver_bytes += bytes;
    footprints_.remove(member.process().handle());
  });
  try {
    advance(Stage::parked, {Step::wake}, gpus);
  } catch (...) {
    failure_of([&] { advance(Stage::saved, {Step::evacuate}, gpus); });  // None runs alone.
    throw;
  }
}

void Transaction::advance(Stage from, const AgentRequest& request, const Turns& lent,
                          const std::function<void(Member&)>& after) {
  for (Member& member : family_) {
    if (member.stage() != from) continue;
    advance_one(member, request, lent);
    if (after && member.stage() != from) after(member);
  }
}

/// A member that has ended is no reason to hold up the others.
void Transaction::advance_one(Member& member, const AgentRequest& request, const Turns& lent) {
  try {
    member.take(request, deadline_, lent.descriptor());
    report_.changed = true;
  } catch (const Error& error) {
    if (error.code() != Errc::not_found || family_.size() == 1) throw;
  }
}

void Transaction::count_regions(const Member& member) {
  if (member.agent() == nullptr) return;
  for (const auto& [uuid, bytes] : member.agent()->regions) report_.bytes += bytes;
  report_.copied_bytes += member.agent()->copied_bytes;
}

BytesByUuid Transaction::regions_from(Stage least) const {
  BytesByUuid sums;
  for (const Member& member : family_) {
    if (member.stage() < least || member.agent() == nullptr || !member.process().handle().alive())
      continue;
    for (const auto& [uuid, bytes] : member.agent()->regions) sums[uuid] += bytes;
  }
  return sums;
}

Checkpointed Transaction::checkpointed(const Member& member) const {
  const ProcessHandle& process = member.process().handle();
  const AgentStatus* agent = member.agent();
  Footprint unknown;  // The agent's copy is no sign of what the driver holds.
  if (agent != nullptr && agent->folder.empty()) unknown.private_bytes = agent->stored_bytes;
  return {footprints_.load<Footprint>(process).value_or(unknown), process.private_bytes()};
}

bool Transaction::has_checkpointed_this_process() const {
  return std::any_of(family_.begin(), family_.end(), [](const Member& member) {
    return member.pid() == getpid() && member.stage() == Stage::checkpointed;
  });
}

std::vector<GpuUsage> Transaction::gpu_usage() const {
  return has_checkpointed_this_process() ? read_gpu_usage_elsewhere(deadline_) : read_gpu_usage();
}

}  // namespace vramp::detail
