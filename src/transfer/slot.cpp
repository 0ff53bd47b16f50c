#include "transfer/slot.hpp"

#include <cstring>
#include <utility>

namespace vramp::detail {
namespace {

/// After a failure, the last way to know that a copy has let go of its memory. If this fails too,
/// the context is dead and nothing runs in it.
void quiesce(const Stream& stream) noexcept {
  failure_of([&] { stream.synchronize(); });
}

}  // namespace

StreamPool::StreamPool(Device& device, std::size_t per_direction)
    : device_(device), streams_(2 * per_direction) {}

Stream& StreamPool::at(std::size_t index) {
  const std::scoped_lock lock(mutex_);
  auto& stream = streams_[index % streams_.size()];
  return stream ? *stream : stream.emplace(device_);
}

Slot::Slot(StreamPool& streams, std::size_t index, std::size_t bytes)
    : streams_(&streams), index_(index), bytes_(bytes) {}

std::span<std::byte> Slot::memory() {
  if (!copied_) copied_ = std::make_unique<Event>(streams_->device());
  if (!buffer_) buffer_ = std::make_unique<PinnedBuffer>(streams_->device(), bytes_);
  return buffer_->bytes();
}

void Slot::start_upload(const Task& task, std::byte* device_target,
                        std::span<const std::byte> staged) {
  Stream& stream = streams_->for_upload(index_);
  stream.upload(device_target, staged);
  mark_end(task, stream);
}

void Slot::start_download(const Task& task, const Download& range) {
  Stream& stream = streams_->for_download(index_);
  stream.download(memory().first(range.bytes), range.source);
  mark_end(task, stream);
}

std::span<std::byte> Slot::landing(const ReadChunk& chunk) {
  return memory().subspan(chunk.skew(), chunk.bytes);
}

void Slot::start_chunk(const Task& task) {
  const ReadChunk& chunk = task.chunk();
  const auto staged = memory().subspan(chunk.skew(), chunk.target.size());
  chunk.spread(staged);
  start_upload(task, chunk.target.data(), staged);
}

void Slot::mark_end(const Task& task, Stream& stream) {
  try {
    stream.record(*copied_);
  } catch (...) {
    quiesce(stream);
    throw;
  }
  stream_ = &stream;
  in_flight_ = task;
}

void Slot::finish() noexcept {
  const auto task = std::exchange(in_flight_, std::nullopt);
  if (!task) return;
  if (auto failure = failure_of([&] { copied_->synchronize(); })) {
    quiesce(*stream_);
    task->fail(std::move(failure));
    return;
  }
  if (const auto* download = std::get_if<Download>(&task->work)) {
    std::memcpy(download->target, buffer_->bytes().data(), download->bytes);
  }
  task->succeed();
}

}  // namespace vramp::detail
