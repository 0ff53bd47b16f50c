// The program's own use of the virtual memory API, as by JAX and PyTorch's expandable segments.
// Memory that is mapped once, for one GPU, is parked like a region. It then comes back with another
// handle, so the one that the program has is from then on only a name for it.

#include <algorithm>
#include <map>
#include <utility>

#include "base/failure.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "interpose/allocation_names.hpp"

namespace vramp::detail {
namespace {

CUresult create_and_note(const DriverCall& call, CapCharge charge) {
  return after(call.proceed(), [&](VirtualMemory& memory) {
    memory.add_reference(std::make_shared<VirtualAllocation>(VirtualAllocation{
                             .bytes = call.argument(1),
                             .properties = *call.argument<CUmemAllocationProp*>(2),
                             .charge = std::move(charge)}),
                         call.result<AllocationHandle>());
  });
}

/// The driver checkpoints a process that has such memory, and never restores it. So it is a share
/// from the start.
CUresult create_on_host(const DriverCall& call) {
  const CUresult result = create_and_note(call, nullptr);
  if (result != CUDA_SUCCESS) return result;
  const auto allocation = with_virtual_memory(
      [&](const VirtualMemory& memory) { return memory.find(call.result<AllocationHandle>()); });
  if (failure_of([&] { turn_into_share(*allocation); }))
    with_virtual_memory([&](VirtualMemory&) { allocation->obstacle = &kUnfollowedMemory; });
  return result;
}

CUresult hook_create(const DriverCall& call) {
  const auto* const properties = call.argument<const CUmemAllocationProp*>(2);
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    return create_on_host(call);
  return with_admission(properties->location.id, call.argument(1),
                        [&](CapCharge charge) { return create_and_note(call, std::move(charge)); });
}

CUresult hook_retain(const DriverCall& call) {
  const Word address = call.argument(1);
  const auto allocation_around = [&](const VirtualMemory& memory) {
    const auto next = memory.by_address.upper_bound(address);
    const bool is_inside = next != memory.by_address.begin() &&
                           address < std::prev(next)->first + std::prev(next)->second.bytes;
    return is_inside ? std::prev(next)->second.allocation : nullptr;
  };
  AllocationHandle surplus = 0;
  const CUresult result = after(call.proceed(), [&](VirtualMemory& memory) {
    auto& handle = call.result<AllocationHandle>();
    if (const auto allocation = allocation_around(memory)) {
      if (allocation->share) surplus = std::exchange(handle, 0);
      memory.add_reference(allocation, handle);
    } else {
      add_obstacle(memory, kLentMemory, handle);  // It is one of vramp's regions.
    }
  });
  if (surplus != 0) started_driver().cuMemRelease(surplus);
  return result;
}

CUresult hook_release(const DriverCall& call) {
  DriverCall translated = call;
  std::shared_ptr<VirtualAllocation> allocation;
  const bool is_only_counted = with_virtual_memory([&](VirtualMemory& memory) {
    allocation = memory.find(call.argument(0));
    if (!allocation) return false;
    translated.registers[0] = allocation->handle;
    if (--allocation->references == 0) memory.by_name.erase(allocation->name);
    return allocation->share != nullptr;
  });
  return is_only_counted ? CUDA_SUCCESS : translated.proceed();
}

CUresult hook_map(const DriverCall& call) {
  return after(with_handles<3>(call), [&](VirtualMemory& memory) {
    const auto allocation = memory.find(call.argument(3));
    if (!allocation) return;
    ++allocation->mappings;
    memory.by_address[call.argument(0)] = {allocation, call.argument(1)};
  });
}

CUresult hook_set_access(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  Device* const gpu = gpu_of_current_primary_context();
  const std::size_t granularity = gpu != nullptr ? gpu->backend().granularity() : 1;
  const auto is_that_gpu = [&](const CUmemLocation& location) {
    return gpu != nullptr && location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
           location.id == gpu->ordinal();
  };
  return after(result, [&](VirtualMemory& memory) {
    const auto last = memory.by_address.lower_bound(call.argument(0) + call.argument(1));
    for (auto entry = memory.by_address.lower_bound(call.argument(0)); entry != last; ++entry) {
      ProgramsMapping& mapping = entry->second;
      for (const CUmemAccessDesc& wanted :
           std::span(call.argument<const CUmemAccessDesc*>(2), call.argument(3))) {
        const auto [location, flags] = wanted;
        std::erase_if(mapping.granted, [&](const CUmemAccessDesc& one) {
          return one.location.type == wanted.location.type && one.location.id == wanted.location.id;
        });
        if (flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) mapping.granted.push_back(wanted);
        if (!is_that_gpu(location) || !is_that_gpu(mapping.allocation->properties.location) ||
            flags == CU_MEM_ACCESS_FLAGS_PROT_NONE || mapping.bytes % granularity != 0)
          mapping.stays_with_driver = true;
        mapping.gpu = gpu;
        mapping.access = flags == CU_MEM_ACCESS_FLAGS_PROT_READ ? Access::read : Access::read_write;
      }
    }
  });
}

CUresult hook_unmap(const DriverCall& call) {
  std::map<CUdeviceptr, ProgramsMapping> removed;
  with_virtual_memory([&](VirtualMemory& memory) {
    for (auto entry = memory.by_address.lower_bound(call.argument(0));
         entry != memory.by_address.end() && entry->first - call.argument(0) < call.argument(1);)
      removed.insert(memory.by_address.extract(entry++));
  });
  const CUresult result = call.proceed();
  with_virtual_memory([&](VirtualMemory& memory) {
    if (result != CUDA_SUCCESS) memory.by_address.merge(removed);
    for (const auto& [address, mapping] : removed) --mapping.allocation->mappings;
  });
  for (const auto& [address, mapping] : removed) forget_obstacles_at(address);
  return result;
}

/// The handles are inside the structures. An array's mapping cannot be made again by its address,
/// so its memory stays with the driver.
CUresult hook_map_arrays(const DriverCall& call) {
  const auto* const given = call.argument<const CUarrayMapInfo*>(0);
  if (given == nullptr) return call.proceed();
  std::vector<CUarrayMapInfo> list(given, given + call.argument<unsigned>(1));
  with_virtual_memory([&](const VirtualMemory& memory) {
    for (CUarrayMapInfo& entry : list) {
      const auto allocation = memory.find(entry.memHandle.memHandle);
      if (entry.memOperationType != CU_MEM_OPERATION_TYPE_MAP || !allocation) continue;
      allocation->backs_an_array = true;
      entry.memHandle.memHandle = allocation->drivers_handle();
      if (allocation->share) allocation->add_obstacle(kUnfollowedMemory);
    }
  });
  DriverCall translated = call;
  translated.registers[0] = reinterpret_cast<Word>(list.data());
  return translated.proceed();
}

/// The driver refuses these calls for the address of a block that it has allocated, and libraries
/// such as NCCL tell the kinds of memory apart by that. The address is the argument at `Position`.
template <std::size_t Position, CUresult (*Run)(const DriverCall&)>
CUresult unless_in_block(const DriverCall& call) {
  return program_block_around(call.argument(Position)) ? CUDA_ERROR_INVALID_VALUE : Run(call);
}

constexpr std::array kMappingHooks{
    Hook{"cuMemCreate", hook_create},
    Hook{"cuMemRetainAllocationHandle", unless_in_block<1, hook_retain>},
    Hook{"cuMemRelease", hook_release},
    Hook{"cuMemMap", hook_map},
    Hook{"cuMemSetAccess", unless_in_block<0, hook_set_access>},
    Hook{"cuMemUnmap", unless_in_block<0, hook_unmap>},
    Hook{"cuMemMapArrayAsync", hook_map_arrays},
    Hook{"cuMemGetAllocationPropertiesFromHandle", with_handles<1>},
};

}  // namespace

std::span<const Hook> mapping_hooks() { return kMappingHooks; }

}  // namespace vramp::detail
