#pragma once

#include <map>
#include <memory>

#include "base/lifetime.hpp"
#include "base/mutex.hpp"
#include "device/address_range.hpp"
#include "memory/allocator.hpp"
#include "memory/heap.hpp"

namespace vramp::detail {

/// Serves an unmodified program's allocations as the driver would: a large block has a region of
/// its own, small ones share, and a region goes back with its last block. Call it under a pass of
/// the gate. Thread-safe.
class ProgramHeap {
 public:
  struct Block {
    std::span<std::byte> bytes;
    std::span<std::byte> region;  ///< The mapped memory that it lies in.
  };

  /// Throws OutOfMemory.
  Block allocate(Device& device, std::size_t bytes);

  /// Whether a block of that size would take no more of the device.
  bool has_small_room(const Device& device, std::size_t bytes);

  /// No queued work may still use the block. It does nothing unless one starts there.
  void free(const std::byte* start);

  /// These allocate and free in the order of a stream, from one pool on one device.
  std::byte* allocate_on(Device& device, std::size_t bytes, void* native_stream);
  void free_on(std::byte* start, void* native_stream);
  std::size_t pooled_bytes();

  /// Waits for the pool's frees, and gives back all that is free.
  void trim();

  /// Gives back what is free by now, down to `keep` bytes in all, without waiting. Returns false if
  /// unfinished frees kept it from getting there.
  bool trim_finished(std::size_t keep);

 private:
  std::span<std::byte> add_region(Device& device, std::size_t bytes, std::size_t gap)
      REQUIRES(mutex_);
  Block allocate_small(Device& device, std::size_t bytes) REQUIRES(mutex_);

  Mutex mutex_;
  std::map<const std::byte*, std::unique_ptr<AddressRange>> regions_ GUARDED_BY(mutex_);
  std::map<const std::byte*, Block> blocks_ GUARDED_BY(mutex_);
  std::map<const Device*, Heap> small_blocks_ GUARDED_BY(mutex_);
  std::atomic<Allocator*> pool_{nullptr};  // Never destroyed.
};

inline ProgramHeap& program_heap() { return process_local<ProgramHeap>(); }

}  // namespace vramp::detail
