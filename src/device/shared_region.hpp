#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "device/backend.hpp"
#include "vramp/region.hpp"

namespace vramp::detail {

/// However large a region is, its descriptors fit in one socket message.
inline constexpr std::size_t kMostPieces = 128;

/// For as long as a process maps shared GPU memory, it holds a memory file of this name. Others can
/// see that in /proc, whatever has become of the keeper or of the bundle's name.
inline constexpr const char* kSharedGpuMemoryLabel = "vramp-shared-gpu-memory";

/// A region, with what another process needs to map it: each piece's descriptor and size, in order.
struct SharedRegion {
  Region region;
  std::vector<Descriptor> descriptors;
  std::vector<std::uint64_t> piece_sizes;
};

/// As Region::create.
SharedRegion create_shared_region(Device& device, std::size_t bytes);

/// The descriptors stay the caller's; the region does not need them afterwards.
Region import_region(Device& device, std::span<const Descriptor> descriptors,
                     std::span<const std::uint64_t> piece_sizes, Access access);

}  // namespace vramp::detail
