#include "vramp/region.hpp"

#include <algorithm>
#include <numeric>

#include "base/sizes.hpp"
#include "device/address_range.hpp"
#include "device/shared_region.hpp"
#include "vramp/error.hpp"

namespace vramp {
namespace detail {
namespace {

void mark_as_shared(AddressRange& range) {
  if (range.device().kind() == DeviceKind::cuda)
    range.hold(create_memory_file(kSharedGpuMemoryLabel, 0));
}

SharedRegion allocate_pieces(Device& device, std::size_t size, Sharing sharing) {
  const GpuPass pass(device);
  // Mapping costs by the piece, so pieces are large.
  const std::size_t piece = round_up((size / kMostPieces) + 1, kGiB);
  auto range = std::make_unique<AddressRange>(device, size);
  if (sharing == Sharing::shareable) mark_as_shared(*range);
  std::vector<Descriptor> descriptors;
  std::vector<std::uint64_t> piece_sizes;
  for (std::size_t offset = 0; offset < size; offset += piece) {
    const auto backing = Backing::create(device, std::min(piece, size - offset), sharing);
    range->map(offset, backing);
    if (sharing == Sharing::shareable) descriptors.push_back(backing.export_descriptor());
    piece_sizes.push_back(backing.size());
  }
  range->set_access(Access::read_write);
  return {Region(std::move(range)), std::move(descriptors), std::move(piece_sizes)};
}

SharedRegion allocate_region(Device& device, std::size_t bytes, Sharing sharing) {
  // Asking first keeps a hopeless request from taking, for a moment, all that is left.
  const auto free = [&] {
    return sharing == Sharing::exclusive ? free_within_cap(device) : device.memory().free;
  };
  if (const auto room = free(); bytes > room) throw OutOfMemory(device.name(), bytes, room);
  const auto size = round_up(std::max<std::size_t>(bytes, 1), device.backend().granularity());
  try {
    return allocate_pieces(device, size, sharing);
  } catch (const OutOfMemory&) {
    throw OutOfMemory(device.name(), size, free());  // The whole, not the last piece.
  }
}

}  // namespace

SharedRegion create_shared_region(Device& device, std::size_t bytes) {
  return allocate_region(device, bytes, Sharing::shareable);
}

Region import_region(Device& device, std::span<const Descriptor> descriptors,
                     std::span<const std::uint64_t> piece_sizes, Access access) {
  if (descriptors.size() != piece_sizes.size()) {
    throw Error(Errc::invalid_argument, device.name(), "each piece needs one descriptor");
  }
  const GpuPass pass(device);
  auto range = std::make_unique<AddressRange>(
      device, std::accumulate(piece_sizes.begin(), piece_sizes.end(), std::size_t{0}));
  mark_as_shared(*range);
  for (std::size_t i = 0, offset = 0; i < descriptors.size(); offset += piece_sizes[i++]) {
    range->map(offset, Backing::import(device, descriptors[i].get(), piece_sizes[i]));
  }
  range->set_access(access);
  return Region(std::move(range));
}

}  // namespace detail

Region Region::create(Device& device, std::size_t bytes) {
  return detail::allocate_region(device, bytes, detail::Sharing::exclusive).region;
}

Region::Region(std::unique_ptr<detail::AddressRange> range) noexcept : range_(std::move(range)) {}
Region::Region(Region&& other) noexcept = default;
Region& Region::operator=(Region&& other) noexcept = default;
Region::~Region() = default;

std::byte* Region::data() const noexcept { return range_->addresses().data(); }
std::size_t Region::size() const noexcept { return range_->addresses().size(); }
Device& Region::device() const noexcept { return range_->device(); }

}  // namespace vramp
