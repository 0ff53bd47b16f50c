#include "transfer/pipeline.hpp"

#include <algorithm>

#include "base/resources.hpp"
#include "device/backend.hpp"
#include "device/host/host_backend.hpp"
#include "transfer/disk_lane.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kMostWorkers = 16;

// Each copy costs about 3.5 us of the link's time, which at 8 MiB is 2%.
constexpr std::size_t kChunksPerSlot = 2;

}  // namespace

void TransferControl::check(std::string_view subject) const {
  if (stop != nullptr && *stop)
    throw Error(Errc::interrupted, std::string(subject), "it was canceled");
  deadline.check(subject);
}

PipelineOptions PipelineOptions::for_this_process() {
  return {.workers = thread_count_setting().value_or(std::min(usable_cpus(), kMostWorkers)),
          .read_policy = read_policy_setting()};
}

Pipeline& Pipeline::of(Device& device) {
  require_own(device);
  return device.backend().services().get<Pipeline>(
      [&] { return std::make_shared<Pipeline>(device, PipelineOptions::for_this_process()); });
}

// A GPU has one link, which one stream fills. The host's streams are threads, and each adds speed.
Pipeline::Pipeline(Device& device, const PipelineOptions& options)
    : options_(options),
      streams_(device, device.backend().host_addressable() ? options.workers : 1) {
  if (!device.backend().host_addressable()) {
    ring_.emplace(streams_, workers_.queue(), options.workers, kChunksPerSlot * options.chunk_bytes,
                  [this](const Task& task) { return divert_to_disk(task); });
  }
  try {
    start_workers();
  } catch (...) {
    if (ring_) ring_->close();
    throw;
  }
}

Pipeline::~Pipeline() {
  if (ring_) ring_->close();
}

void Pipeline::start_workers() {
  for (std::size_t worker = 0; worker < options_.workers; ++worker) {
    if (ring_) {
      workers_.add_thread("vramp-transfer", [&ring = *ring_] { ring.serve(); });
    } else {
      workers_.add_worker("vramp-transfer", [this](const Task& task) { perform_in_place(task); });
    }
  }
}

template <class Chunk, class ToWork>
ReadReport Pipeline::transfer(const std::vector<Chunk>& chunks, ToWork to_work,
                              const TransferControl& control) {
  // Before the ticket: the check may wait for a thread that is at the gate, as Python's does.
  control.check(subject());
  const auto job = std::make_shared<Job>(
      chunks.size(), ring_ && !chunks.empty() ? take_gate_ticket() : nullptr, control.stop);
  std::deque<Task> tasks;
  std::uint64_t bytes = 0;
  for (const Chunk& chunk : chunks) {
    tasks.push_back({job, to_work(chunk), tasks.size()});
    bytes += tasks.back().bytes();
  }
  run(*job, std::move(tasks), bytes, control);
  return {.bytes_buffered = bytes - job->bytes_direct, .bytes_direct = job->bytes_direct};
}

ReadReport Pipeline::read(std::span<const FileRange> ranges, const TransferControl& control) {
  return transfer(
      plan_reads(ranges, options_.chunk_bytes), [](const ReadChunk& chunk) { return &chunk; },
      control);
}

void Pipeline::copy(Direction direction, HostBytes& host, std::span<const CopyRange> ranges,
                    const TransferControl& control) {
  // A worker takes a whole chunk of a download, and smaller ones keep more workers busy. A long
  // download fills fresh memory, and workers that share a huge page would each clear it.
  const bool is_short = bytes_in(ranges) <= 32 * options_.chunk_bytes;
  const std::size_t in_memory =
      is_short ? std::min(options_.chunk_bytes / 2, 2 * kPartBytes) : options_.chunk_bytes / 2;
  transfer(
      plan_copies(ranges, host.waits_for_disk() ? options_.chunk_bytes : in_memory),
      [&](const CopyRange& chunk) { return Copy{direction, &host, chunk}; }, control);
}

void Pipeline::run(Job& job, std::deque<Task> tasks, std::uint64_t bytes,
                   const TransferControl& control) {
  workers_.queue().push(std::move(tasks));
  if (ring_) ring_->wake();
  auto failure = failure_of([&] {
    const Deadline::Clock::duration tick = std::chrono::milliseconds(50);
    while (!job.wait_for(control.deadline.next_check().value_or(tick))) {
      control.check(subject());
      if (control.progress) control.progress(job.bytes_done, bytes);
    }
  });
  if (failure) job.fail(std::move(failure));
  if (job.failed()) {
    workers_.queue().purge();
    const MutexLock lock(disk_mutex_);
    if (disk_) disk_->queue().purge();
  }
  job.finish();
  if (job.bytes_done != bytes) control.check(subject());
  if (control.progress) control.progress(bytes, bytes);
}

std::string Pipeline::subject() const { return "the transfer on " + streams_.device().name(); }

void Pipeline::perform_in_place(const Task& task) {
  if (divert_to_disk(task)) return;
  if (task.direction() == Direction::upload) prepare_for_writing(task.on_device());
  task.exchange(task.on_device(), 0);
  task.settle();
}

bool Pipeline::divert_to_disk(const Task& task) {
  const ReadChunk* chunk = task.chunk();
  if (chunk == nullptr || options_.read_policy == ReadPolicy::buffered) return false;
  if (options_.read_policy == ReadPolicy::automatic &&
      chunk->file->is_cached(chunk->offset, chunk->bytes)) {
    return false;
  }
  if (chunk->file->direct_descriptor() < 0) return false;
  const MutexLock lock(disk_mutex_);
  if (!disk_) disk_ = start_disk_lane(streams_, options_.disk_depth, options_.chunk_bytes);
  disk_->queue().push({task});
  return true;
}

}  // namespace vramp::detail
