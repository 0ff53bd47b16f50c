#pragma once

#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "device/pinned_buffer.hpp"
#include "transfer/job.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {

/// The streams that slots share, each made on first use. Thread-safe.
class StreamPool {
 public:
  StreamPool(Device& device, std::size_t per_direction);

  [[nodiscard]] Device& device() const noexcept { return device_; }
  Stream& for_upload(std::size_t slot) { return at(2 * slot); }
  Stream& for_download(std::size_t slot) { return at((2 * slot) + 1); }

 private:
  Stream& at(std::size_t index);

  Device& device_;
  std::mutex mutex_;
  std::vector<std::optional<Stream>> streams_;
};

/// A piece of the pinned ring, and the one copy in flight to or from it. It belongs to one thread,
/// and takes its memory on first use.
class Slot {
 public:
  Slot(StreamPool& streams, std::size_t index, std::size_t bytes);

  /// The slot must be idle.
  std::span<std::byte> memory();

  /// These queue a copy and take over `task`. If they throw, nothing is in flight, and the task is
  /// still the caller's to settle.
  void start_upload(const Task& task, std::byte* device_target, std::span<const std::byte> staged);
  void start_download(const Task& task, const Download& range);

  /// Where the chunk's bytes belong in memory(): as an O_DIRECT read of its blocks leaves them.
  std::span<std::byte> landing(const ReadChunk& chunk);

  /// start_upload() for a chunk that has landed.
  void start_chunk(const Task& task);

  /// Waits for the copy in flight, if any, and settles its task. The slot is then idle.
  void finish() noexcept;

 private:
  void mark_end(const Task& task, Stream& stream);

  StreamPool* streams_;
  std::size_t index_;
  std::size_t bytes_;
  std::unique_ptr<PinnedBuffer> buffer_;
  std::unique_ptr<Event> copied_;
  Stream* stream_ = nullptr;
  std::optional<Task> in_flight_;
};

}  // namespace vramp::detail
