#pragma once

#include <map>
#include <memory>
#include <mutex>

#include "device/address_range.hpp"
#include "device/interception.hpp"
#include "memory/allocator.hpp"
#include "memory/heap.hpp"

namespace vramp::detail {

/// Serves an unmodified program as the driver would: a large block has a region of its own, small
/// ones share, and a region goes back with its last block. Thread-safe.
class ProgramHeap final : public ProgramMemory {
 public:
  Block allocate(Device& device, std::size_t bytes) override;
  bool has_small_room(const Device& device, std::size_t bytes) override;
  void free(const std::byte* start) override;

  std::byte* allocate_on(Device& device, std::size_t bytes, void* native_stream) override;
  void free_on(std::byte* start, void* native_stream) override;
  std::size_t pooled_bytes() override;
  void trim() override;
  bool trim_finished(std::size_t keep) override;

 private:
  std::span<std::byte> add_region(Device& device, std::size_t bytes, std::size_t gap);
  Block allocate_small(Device& device, std::size_t bytes);

  std::mutex mutex_;
  std::map<const std::byte*, std::unique_ptr<AddressRange>> regions_;
  std::map<const std::byte*, Block> blocks_;
  std::map<const Device*, Heap> small_blocks_;
  std::atomic<Allocator*> pool_{nullptr};  // Never destroyed.
};

}  // namespace vramp::detail
