#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <span>

#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "transfer/lane.hpp"
#include "transfer/plan.hpp"

namespace vramp::detail {

struct PipelineOptions {
  std::size_t workers = 1;
  std::size_t slot_bytes = 2 * kMiB;  ///< A multiple of kDiskBlock.
  std::size_t disk_depth = 32;
  ReadPolicy read_policy = ReadPolicy::automatic;

  /// From the CPUs that the process may use, and the settings.
  static PipelineOptions for_this_process();
};

struct TransferControl {
  Deadline deadline{};

  /// Called on the caller's thread, about every 50 ms and at the end. Throwing stops the transfer.
  std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_total)> progress{};
};

struct ReadReport {
  std::uint64_t bytes_buffered = 0;
  std::uint64_t bytes_direct = 0;
};

/// Moves bulk bytes to and from one device through a small pinned ring, sharing its workers fairly
/// between concurrent transfers. Thread-safe.
///
/// Each call blocks, and is not ordered with the caller's streams. However it ends, by then nothing
/// touches its ranges any more; after a failure the targets hold a mix of old and new.
class Pipeline {
 public:
  /// The one that the whole process shares.
  static Pipeline& of(Device& device);

  Pipeline(Device& device, const PipelineOptions& options);

  ReadReport read(std::span<const FileRange> ranges, const TransferControl& control = {});

  /// From and to any host memory.
  void upload(std::span<const MemoryRange> ranges, const TransferControl& control = {});
  void download(std::span<const MemoryRange> ranges, const TransferControl& control = {});

 private:
  template <class Chunk, class ToWork>
  ReadReport transfer(const std::vector<Chunk>& chunks, ToWork to_work,
                      const TransferControl& control);
  void run(Job& job, std::deque<Task> tasks, std::uint64_t bytes, const TransferControl& control);

  void perform(const Task& task, Slot& slot);
  void perform_read(const Task& task, Slot& slot);
  [[nodiscard]] bool goes_direct(const ReadChunk& chunk) const;
  FairQueue& disk_queue();

  PipelineOptions options_;
  bool host_addressable_;
  StreamPool streams_;
  std::mutex disk_mutex_;
  std::unique_ptr<Lane> disk_;  // Started by the first range that is not cached.
  Lane workers_;
};

}  // namespace vramp::detail
