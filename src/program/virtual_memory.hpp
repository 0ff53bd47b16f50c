#pragma once

#include <algorithm>
#include <map>
#include <memory>
#include <set>

#include "base/mutex.hpp"
#include "device/cuda/share.hpp"
#include "device/mappings.hpp"
#include "program/obstacle.hpp"

// The tables of the program's own use of the virtual memory API.

namespace vramp::detail {

using AllocationHandle = CUmemGenericAllocationHandle;

/// It lives while it has a reference or a mapping.
struct VirtualAllocation {
  AllocationHandle handle = 0;
  AllocationHandle name = 0;
  std::size_t references = 0;
  std::size_t mappings = 0;
  std::size_t bytes = 0;
  CUmemAllocationProp properties{};
  const Obstacle* obstacle = nullptr;
  bool backs_an_array = false;
  CapCharge charge{};

  /// If it is set, it has the driver's only reference, `handle` is 0, and the program's references
  /// are merely counted.
  std::shared_ptr<Share> share{};

  /// The other members of a share must leave its memory where it is, too.
  void add_obstacle(const Obstacle& cause) {
    if (obstacle == nullptr || !cause.allows_keep_context) obstacle = &cause;
    if (share) share->note_other_use();
  }

  [[nodiscard]] AllocationHandle drivers_handle() const { return share ? share->handle() : handle; }
};

inline bool is_open_to_cpu(std::span<const CUmemAccessDesc> granted) {
  return std::ranges::any_of(granted, [](const CUmemAccessDesc& one) {
    return one.location.type != CU_MEM_LOCATION_TYPE_DEVICE;
  });
}

struct ProgramsMapping {
  std::shared_ptr<VirtualAllocation> allocation;
  std::size_t bytes = 0;
  Device* gpu = nullptr;  // Once it has access.
  Access access = Access::read;
  bool stays_with_driver = false;
  std::vector<CUmemAccessDesc> granted{};  // One for each location that has access.

  [[nodiscard]] bool can_be_parked() const {
    return gpu != nullptr && !stays_with_driver && allocation->mappings == 1 &&
           allocation->bytes == bytes && allocation->obstacle == nullptr && !allocation->share &&
           !allocation->backs_an_array;
  }
};

struct VirtualMemory {
  std::map<AllocationHandle, std::shared_ptr<VirtualAllocation>> by_name;
  std::map<CUdeviceptr, ProgramsMapping> by_address;
  AllocationHandle last_made_up = AllocationHandle{0x7A} << 56U;

  [[nodiscard]] std::shared_ptr<VirtualAllocation> find(AllocationHandle name) const {
    const auto found = by_name.find(name);
    return found != by_name.end() ? found->second : nullptr;
  }

  /// `handle` has just come from the driver, or is 0 for a share. It is replaced with the name.
  void add_reference(const std::shared_ptr<VirtualAllocation>& allocation,
                     AllocationHandle& handle) {
    allocation->handle = handle;
    if (allocation->references++ == 0) {
      allocation->name = handle == 0 || by_name.contains(handle) ? ++last_made_up : handle;
      by_name[allocation->name] = allocation;
    }
    handle = allocation->name;
  }
};

template <class Use>
auto with_virtual_memory(Use use) {
  return process_local<Guarded<VirtualMemory>>().with(use);
}

std::set<const Obstacle*> obstacles_among_mappings();
bool has_mappings_for_the_driver();

}  // namespace vramp::detail
