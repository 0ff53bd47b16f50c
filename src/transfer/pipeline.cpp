#include "transfer/pipeline.hpp"

#include <algorithm>
#include <cstring>
#include <map>

#include "base/resources.hpp"
#include "device/backend.hpp"
#include "device/host/host_backend.hpp"
#include "transfer/disk_lane.hpp"

namespace vramp::detail {
namespace {

// The ring has to stay in the last-level cache: at twice this size, loads can take half as long
// again.
constexpr std::size_t kMostWorkers = 16;
constexpr std::size_t kSlotsPerWorker = 2;

struct SharedPipelines {
  std::mutex mutex;
  std::map<const Device*, Pipeline> by_device;
};

}  // namespace

PipelineOptions PipelineOptions::for_this_process() {
  return {.workers = thread_count_setting().value_or(std::min(usable_cpus(), kMostWorkers)),
          .read_policy = read_policy_setting()};
}

Pipeline& Pipeline::of(Device& device) {
  require_own(device);
  auto& shared = process_local<SharedPipelines>();
  const std::scoped_lock lock(shared.mutex);
  const auto known = shared.by_device.find(&device);
  if (known != shared.by_device.end()) return known->second;
  return shared.by_device.try_emplace(&device, device, PipelineOptions::for_this_process())
      .first->second;
}

// A GPU has one link, which one stream fills. The host's streams are threads, and each adds speed.
Pipeline::Pipeline(Device& device, const PipelineOptions& options)
    : options_(options),
      host_addressable_(device.backend().host_addressable()),
      streams_(device, host_addressable_ ? options.workers : 1) {
  for (std::size_t worker = 0; worker < options.workers; ++worker) {
    workers_.add_thread("vramp-transfer", [this, worker] {
      auto slots = make_slots(streams_, worker, kSlotsPerWorker, options_.slot_bytes);
      serve_in_turn(workers_.queue(), slots,
                    [this](const Task& task, Slot& slot) { perform(task, slot); });
    });
  }
}

template <class Chunk, class ToWork>
ReadReport Pipeline::transfer(const std::vector<Chunk>& chunks, ToWork to_work,
                              const TransferControl& control) {
  const auto job = std::make_shared<Job>(chunks.size());
  std::deque<Task> tasks;
  std::uint64_t bytes = 0;
  for (const Chunk& chunk : chunks) {
    tasks.push_back({job, to_work(chunk), tasks.size()});
    bytes += chunk.bytes;
  }
  run(*job, std::move(tasks), bytes, control);
  return {.bytes_buffered = bytes - job->bytes_direct, .bytes_direct = job->bytes_direct};
}

ReadReport Pipeline::read(std::span<const FileRange> ranges, const TransferControl& control) {
  return transfer(
      plan_reads(ranges, options_.slot_bytes), [](const ReadChunk& chunk) { return &chunk; },
      control);
}

void Pipeline::upload(std::span<const MemoryRange> ranges, const TransferControl& control) {
  transfer(
      plan_copies(ranges, options_.slot_bytes),
      [](const MemoryRange& chunk) { return Upload{chunk}; }, control);
}

void Pipeline::download(std::span<const MemoryRange> ranges, const TransferControl& control) {
  transfer(
      plan_copies(ranges, options_.slot_bytes),
      [](const MemoryRange& chunk) { return Download{chunk}; }, control);
}

void Pipeline::run(Job& job, std::deque<Task> tasks, std::uint64_t bytes,
                   const TransferControl& control) {
  const std::string subject = "the transfer on " + streams_.device().name();
  control.deadline.check(subject);
  workers_.queue().push(std::move(tasks));
  auto failure = failure_of([&] {
    const Deadline::Clock::duration tick = std::chrono::milliseconds(50);
    while (!job.wait_for(control.deadline.next_check().value_or(tick))) {
      control.deadline.check(subject);
      if (control.progress) control.progress(job.bytes_done, bytes);
    }
  });
  if (failure) job.fail(std::move(failure));
  if (job.failed()) {
    workers_.queue().purge();
    const std::scoped_lock lock(disk_mutex_);
    if (disk_) disk_->queue().purge();
  }
  job.finish();
  if (control.progress) control.progress(bytes, bytes);
}

void Pipeline::perform(const Task& task, Slot& slot) {
  const auto* upload = std::get_if<Upload>(&task.work);
  const auto* download = std::get_if<Download>(&task.work);
  if (upload == nullptr && download == nullptr) {
    perform_read(task, slot);
  } else if (host_addressable_) {
    const MemoryRange& range =
        upload != nullptr ? *upload : static_cast<const MemoryRange&>(*download);
    std::memcpy(range.target, range.source, range.bytes);
    task.succeed();
  } else if (upload != nullptr) {
    const auto staged = slot.memory().first(upload->bytes);
    std::memcpy(staged.data(), upload->source, staged.size());
    slot.start_upload(task, upload->target, staged);
  } else {
    slot.start_download(task, *download);
  }
}

void Pipeline::perform_read(const Task& task, Slot& slot) {
  const ReadChunk& chunk = task.chunk();
  if (goes_direct(chunk)) {
    disk_queue().push({task});
  } else if (host_addressable_) {
    prepare_for_writing(chunk.target);
    chunk.file->read(chunk.target.first(chunk.bytes), chunk.offset);
    chunk.spread(chunk.target);
    task.succeed();
  } else {
    chunk.file->read(slot.landing(chunk), chunk.offset);
    slot.start_chunk(task);
  }
}

bool Pipeline::goes_direct(const ReadChunk& chunk) const {
  if (options_.read_policy == ReadPolicy::buffered) return false;
  if (options_.read_policy == ReadPolicy::automatic &&
      chunk.file->is_cached(chunk.offset, chunk.bytes)) {
    return false;
  }
  return chunk.file->direct_descriptor() >= 0;
}

FairQueue& Pipeline::disk_queue() {
  const std::scoped_lock lock(disk_mutex_);
  if (!disk_) disk_ = start_disk_lane(streams_, options_.disk_depth, options_.slot_bytes);
  return disk_->queue();
}

}  // namespace vramp::detail
