#pragma once

#include <functional>
#include <memory>
#include <span>

#include "base/mutex.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "transfer/lane.hpp"
#include "transfer/plan.hpp"
#include "transfer/staging_ring.hpp"

namespace vramp::detail {

struct PipelineOptions {
  std::size_t workers = 1;
  std::size_t chunk_bytes = 4 * kMiB;  ///< Of a file; a multiple of kDiskBlock.
  std::size_t disk_depth = 16;
  ReadPolicy read_policy = ReadPolicy::automatic;

  /// From the CPUs that the process may use, and the settings.
  static PipelineOptions for_this_process();
};

struct TransferControl {
  Deadline deadline{};

  /// Called on the caller's thread, about every 50 ms and at the end. Throwing stops the transfer.
  std::function<void(std::uint64_t bytes_done, std::uint64_t bytes_total)> progress{};

  /// Once set, it stays so. Unlike the deadline, it is seen before every chunk.
  const std::atomic<bool>* stop = nullptr;

  /// Throws Error (timed_out, interrupted) if it is time to give up.
  void check(std::string_view subject) const;
};

struct ReadReport {
  std::uint64_t bytes_buffered = 0;
  std::uint64_t bytes_direct = 0;
};

/// Moves bulk bytes to and from one device through a small pinned ring, sharing its workers fairly
/// between concurrent transfers. Thread-safe.
///
/// Each call blocks, and is not ordered with the caller's streams. However it ends, by then nothing
/// touches its ranges any more; after a failure the targets hold a mix of old and new. A suspension
/// waits for it.
class Pipeline {
 public:
  /// The one that the whole process shares.
  static Pipeline& of(Device& device);

  Pipeline(Device& device, const PipelineOptions& options);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  ReadReport read(std::span<const FileRange> ranges, const TransferControl& control = {});

  void copy(Direction direction, HostBytes& host, std::span<const CopyRange> ranges,
            const TransferControl& control = {});

 private:
  void start_workers();

  template <class Chunk, class ToWork>
  ReadReport transfer(const std::vector<Chunk>& chunks, ToWork to_work,
                      const TransferControl& control);
  void run(Job& job, std::deque<Task> tasks, std::uint64_t bytes, const TransferControl& control);

  [[nodiscard]] std::string subject() const;
  void perform_in_place(const Task& task);
  bool divert_to_disk(const Task& task);

  PipelineOptions options_;
  StreamPool streams_;
  Mutex disk_mutex_;
  std::unique_ptr<Lane> disk_
      GUARDED_BY(disk_mutex_);       // Started by the first range that is not cached.
  std::optional<StagingRing> ring_;  // The host needs none.
  Lane workers_;
};

}  // namespace vramp::detail
