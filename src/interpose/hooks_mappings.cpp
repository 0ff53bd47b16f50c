// The program's own use of the virtual memory API, as by JAX and PyTorch's expandable segments.
// Memory that is mapped once, for one GPU, is parked like a region. It then comes back with another
// handle, so the one that the program has is from then on only a name for it.
//
// No lock is held over a call of the driver, which another tool may have locked. So an entry is
// made after the call and removed before it: another thread may get the same value as soon as it is
// free.

#include <algorithm>
#include <map>

#include "device/cuda/cuda_backend.hpp"
#include "interpose/hook.hpp"
#include "program/virtual_memory.hpp"

namespace vramp::detail {
namespace {

/// The arguments at those positions are names.
template <std::size_t... Position>
CUresult with_handles(const DriverCall& call) {
  DriverCall translated = call;
  with_virtual_memory([&](const VirtualMemory& memory) {
    for (const std::size_t position : {Position...}) {
      if (const auto allocation = memory.find(call.argument(position)))
        translated.registers[position] = allocation->handle;
    }
  });
  return translated.proceed();
}

/// If `result` is success, calls `note` with the tables.
template <class Note>
CUresult after(CUresult result, Note note) {
  if (result == CUDA_SUCCESS) with_virtual_memory(note);
  return result;
}

CUresult create_and_note(const DriverCall& call, CapCharge charge) {
  return after(call.proceed(), [&](VirtualMemory& memory) {
    memory.add_reference(std::make_shared<VirtualAllocation>(VirtualAllocation{
                             .bytes = call.argument(1),
                             .properties = *call.argument<CUmemAllocationProp*>(2),
                             .charge = std::move(charge)}),
                         call.result<AllocationHandle>());
  });
}

CUresult hook_create(const DriverCall& call) {
  const auto* const properties = call.argument<const CUmemAllocationProp*>(2);
  if (properties == nullptr || properties->location.type != CU_MEM_LOCATION_TYPE_DEVICE)
    return create_and_note(call, nullptr);
  return with_admission(properties->location.id, call.argument(1),
                        [&](CapCharge charge) { return create_and_note(call, std::move(charge)); });
}

void add_obstacle(VirtualMemory& memory, const char* obstacle, AllocationHandle& handle) {
  auto allocation = memory.find(handle);
  if (!allocation || allocation->handle != handle)
    allocation = std::make_shared<VirtualAllocation>();
  allocation->obstacle = obstacle;
  memory.add_reference(allocation, handle);
}

CUresult hook_import(const DriverCall& call) {
  return after(call.proceed(), [&](VirtualMemory& memory) {
    add_obstacle(memory, kImportedMemory, call.result<AllocationHandle>());
  });
}

CUresult hook_export(const DriverCall& call) {
  return after(with_handles<1>(call), [&](const VirtualMemory& memory) {
    if (const auto allocation = memory.find(call.argument(1)))
      allocation->obstacle = kExportedMemory;
  });
}

CUresult hook_retain(const DriverCall& call) {
  return after(call.proceed(), [&](VirtualMemory& memory) {
    const Word address = call.argument(1);
    const auto next = memory.by_address.upper_bound(address);
    if (next != memory.by_address.begin() &&
        address < std::prev(next)->first + std::prev(next)->second.bytes) {
      memory.add_reference(std::prev(next)->second.allocation, call.result<AllocationHandle>());
    } else {
      add_obstacle(memory, kLentMemory,
                   call.result<AllocationHandle>());  // One of vramp's regions.
    }
  });
}

CUresult hook_release(const DriverCall& call) {
  DriverCall translated = call;
  with_virtual_memory([&](VirtualMemory& memory) {
    const auto allocation = memory.find(call.argument(0));
    if (!allocation) return;
    translated.registers[0] = allocation->handle;
    if (--allocation->references == 0) memory.by_name.erase(allocation->name);
  });
  return translated.proceed();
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
      for (const auto& [location, flags] :
           std::span(call.argument<const CUmemAccessDesc*>(2), call.argument(3))) {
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
      entry.memHandle.memHandle = allocation->handle;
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
    Hook{"cuMemImportFromShareableHandle", hook_import},
    Hook{"cuMulticastCreate", hook_import},
    Hook{"cuMemExportToShareableHandle", hook_export},
    Hook{"cuMemRetainAllocationHandle", unless_in_block<1, hook_retain>},
    Hook{"cuMemRelease", hook_release},
    Hook{"cuMemMap", hook_map},
    Hook{"cuMemSetAccess", unless_in_block<0, hook_set_access>},
    Hook{"cuMemUnmap", unless_in_block<0, hook_unmap>},
    Hook{"cuMemMapArrayAsync", hook_map_arrays},
    Hook{"cuMemGetAllocationPropertiesFromHandle", with_handles<1>},
    Hook{"cuMulticastAddDevice", with_handles<0>},
    Hook{"cuMulticastBindAddr", with_handles<0>},
    Hook{"cuMulticastBindAddr_v2", with_handles<0>},
    Hook{"cuMulticastBindMem", with_handles<0, 2>},
    Hook{"cuMulticastBindMem_v2", with_handles<0, 3>},
    Hook{"cuLogicalEndpointBindMem", with_handles<3>},
    Hook{"cuMulticastUnbind", with_handles<0>},
};

}  // namespace

std::span<const Hook> mapping_hooks() { return kMappingHooks; }

}  // namespace vramp::detail
