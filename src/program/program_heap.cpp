#include "program/program_heap.hpp"

#include "base/sizes.hpp"
#include "device/cuda/program_blocks.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kLargestSmallBlock = kMiB;
constexpr std::size_t kDriversAlignment = 512;

/// Its destructor would wait for the device.
void unmap_pieces(AddressRange& range, std::size_t bytes) {
  for (std::size_t at = 0; at < bytes; at += kProgramPieceBytes) range.unmap(at);
}

}  // namespace

ProgramHeap::Block ProgramHeap::allocate(Device& device, std::size_t bytes) {
  if (bytes > kLargestBlock) throw OutOfMemory(device.name(), bytes, device.memory().free);
  const MutexLock lock(mutex_);
  Block block;
  if (bytes <= kLargestSmallBlock) {
    block = allocate_small(device, bytes);
  } else {
    // Or a hopeless request would take, for a moment, all that is left.
    if (bytes > kProgramPieceBytes && bytes > device.memory().free)
      throw OutOfMemory(device.name(), bytes, device.memory().free);
    block.region = add_region(device, bytes, 0);
    block.bytes = block.region.first(bytes);
  }
  blocks_.emplace(block.bytes.data(), block);
  return block;
}

ProgramHeap::Block ProgramHeap::allocate_small(Device& device, std::size_t bytes) {
  Heap& heap = small_blocks_[&device];
  const std::size_t padded = round_up(bytes, kDriversAlignment);
  const std::size_t step = device.backend().granularity();
  Address address = heap.allocate(padded);
  if (address == 0) {
    // The gap keeps the heap from joining two regions.
    const auto fresh = add_region(device, 2 * kLargestSmallBlock, step);
    heap.add_free({reinterpret_cast<Address>(fresh.data()), fresh.size()});
    address = heap.allocate(padded);
  }
  const auto block = Extent{address, bytes}.span();
  const auto reserved = std::prev(regions_.upper_bound(block.data()))->second->addresses();
  return {block, reserved.first(reserved.size() - step)};
}

std::span<std::byte> ProgramHeap::add_region(Device& device, std::size_t bytes, std::size_t gap) {
  const std::size_t size = round_up(bytes, device.backend().granularity());
  auto range = std::make_unique<AddressRange>(device, size + gap);
  std::size_t mapped = 0;
  try {
    for (; mapped < size; mapped += kProgramPieceBytes)
      range->map(mapped, Backing::create(device, std::min(kProgramPieceBytes, size - mapped),
                                         Sharing::exclusive));
  } catch (...) {
    unmap_pieces(*range, mapped);
    throw;
  }
  range->set_access(Access::read_write);
  const auto region = range->addresses().first(size);
  regions_.emplace(region.data(), std::move(range));
  return region;
}

void ProgramHeap::free(const std::byte* start) {
  const MutexLock lock(mutex_);
  const auto entry = blocks_.extract(start);
  if (entry.empty()) return;
  const Block& block = entry.mapped();
  Heap& heap = small_blocks_[&regions_.at(block.region.data())->device()];
  if (const auto small = heap.take_live(reinterpret_cast<Address>(start))) {
    const Extent joined = heap.take_around(*small);
    if (joined.bytes < block.region.size()) {
      heap.add_free(joined);
      return;
    }
  }
  unmap_pieces(*regions_.extract(block.region.data()).mapped(), block.region.size());
}

bool ProgramHeap::has_small_room(const Device& device, std::size_t bytes) {
  const MutexLock lock(mutex_);
  return small_blocks_[&device].largest_free() >= 2 * round_up(bytes, kDriversAlignment);
}

std::byte* ProgramHeap::allocate_on(Device& device, std::size_t bytes, void* native_stream) {
  if (pool_ == nullptr) {
    const MutexLock lock(mutex_);
    if (pool_ == nullptr) pool_ = new Allocator(device);
  }
  if (bytes > kLargestBlock) throw OutOfMemory(device.name(), bytes, 0);
  // Every block is then aligned as the driver's are.
  return reinterpret_cast<std::byte*>(pool_.load()->allocate(
      round_up(bytes, kDriversAlignment), StreamView::native(native_stream), {}));
}

void ProgramHeap::free_on(std::byte* start, void* native_stream) {
  std::ignore =
      pool_.load()->deallocate(reinterpret_cast<Address>(start), StreamView::native(native_stream));
}

std::size_t ProgramHeap::pooled_bytes() {
  return pool_ != nullptr ? pool_.load()->statistics().reserved : 0;
}

void ProgramHeap::trim() {
  if (pool_ != nullptr) pool_.load()->trim({});
}

bool ProgramHeap::trim_finished(std::size_t keep) {
  return pool_ == nullptr || pool_.load()->trim_finished(keep);
}

}  // namespace vramp::detail
