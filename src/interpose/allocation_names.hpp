#pragma once

#include "interpose/hook.hpp"
#include "program/virtual_memory.hpp"

// What the hooks of the virtual memory API have in common.
//
// No lock is held over a call of the driver, which another tool may have locked. So an entry is
// made after the call and removed before it: another thread may get the same value as soon as it is
// free. And since the end of a share calls the driver, an allocation never ends under the lock.

namespace vramp::detail {

/// The arguments at those positions are names.
template <std::size_t... Position>
CUresult with_handles(const DriverCall& call) {
  DriverCall translated = call;
  with_virtual_memory([&](const VirtualMemory& memory) {
    for (const std::size_t position : {Position...}) {
      if (const auto allocation = memory.find(call.argument(position)))
        translated.registers[position] = allocation->drivers_handle();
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

/// Notes a handle that has just come from the driver, for memory that vramp did not see made.
inline void add_obstacle(VirtualMemory& memory, const Obstacle& obstacle,
                         AllocationHandle& handle) {
  auto allocation = memory.find(handle);
  if (!allocation || allocation->handle != handle)
    allocation = std::make_shared<VirtualAllocation>();
  allocation->obstacle = &obstacle;
  memory.add_reference(allocation, handle);
}

/// Puts an allocation that this process has made behind a share, unless it is so already.
std::shared_ptr<Share> turn_into_share(VirtualAllocation& allocation);

}  // namespace vramp::detail
