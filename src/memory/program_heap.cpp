#include "memory/program_heap.hpp"

#include "base/sizes.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kLargestSmallBlock = kMiB;
constexpr std::size_t kDriversAlignment = 512;

}  // namespace

ProgramMemory::Block ProgramHeap::allocate(Device& device, std::size_t bytes) {
  if (bytes > kLargestBlock) throw OutOfMemory(device.name(), bytes, device.memory().free);
  const std::scoped_lock lock(mutex_);
  Block block{&device, {}, {}};
  if (bytes <= kLargestSmallBlock) {
    block = allocate_small(device, bytes);
  } else {
    block.region = add_region(device, bytes, 0);
    block.bytes = block.region.first(bytes);
  }
  blocks_.emplace(block.bytes.data(), block);
  return block;
}

ProgramMemory::Block ProgramHeap::allocate_small(Device& device, std::size_t bytes) {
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
  return {&device, block, reserved.first(reserved.size() - step)};
}

std::span<std::byte> ProgramHeap::add_region(Device& device, std::size_t bytes, std::size_t gap) {
  const auto backing =
      Backing::create(device, round_up(bytes, device.backend().granularity()), Sharing::exclusive);
  auto range = std::make_unique<AddressRange>(device, backing.size() + gap);
  range->map(0, backing);
  range->set_access(Access::read_write);
  const auto region = range->addresses().first(backing.size());
  regions_.emplace(region.data(), std::move(range));
  return region;
}

void ProgramHeap::free(const std::byte* start) {
  const std::scoped_lock lock(mutex_);
  const auto entry = blocks_.extract(start);
  if (entry.empty()) return;
  const Block& block = entry.mapped();
  Heap& heap = small_blocks_[block.device];
  if (const auto small = heap.take_live(reinterpret_cast<Address>(start))) {
    const Extent joined = heap.take_around(*small);
    if (joined.bytes < block.region.size()) {
      heap.add_free(joined);
      return;
    }
  }
  regions_.extract(block.region.data()).mapped()->unmap(0);  // Its destructor would wait again.
}

std::optional<ProgramMemory::Block> ProgramHeap::block_around(const std::byte* address) {
  const std::scoped_lock lock(mutex_);
  const auto after = blocks_.upper_bound(address);
  if (after == blocks_.begin()) return std::nullopt;
  const Block& block = std::prev(after)->second;
  return address < block.bytes.data() + block.bytes.size() ? std::optional(block) : std::nullopt;
}

std::vector<ProgramMemory::Block> ProgramHeap::blocks_on(const Device& device) {
  const std::scoped_lock lock(mutex_);
  std::vector<Block> found;
  for (const auto& [start, block] : blocks_) {
    if (block.device == &device) found.push_back(block);
  }
  return found;
}

}  // namespace vramp::detail
