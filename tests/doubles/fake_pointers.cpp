// What the driver says about an address. For virtual memory the answers are an H200's.

#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

template <class T>
bool give(void* place, T value) {
  std::memcpy(place, static_cast<const void*>(&value), sizeof value);
  return true;
}

/// False if the memory has no such attribute.
bool give_attribute(CUdeviceptr address, CUpointer_attribute attribute, void* place) {
  const auto* const found = mapping_around(address);
  if (found == nullptr) return false;
  const Memory& memory = *found->second.memory;
  const auto [start, bytes] = *std::prev(state().reservations.upper_bound(address));
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give<unsigned>(place, CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL:
      return give(place, static_cast<int>(std::ranges::find(state().visible, memory.gpu) -
                                          state().visible.begin()));
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER:
      return give(place, address);
    case CU_POINTER_ATTRIBUTE_HOST_POINTER:
      return false;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      return give(place, start);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      return give(place, bytes);
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      return give(place, found->first);
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      return give(place, memory.bytes);
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      return give<std::uint64_t>(place, found->first / kGranularity);
    case CU_POINTER_ATTRIBUTE_MAPPED:
      return give(place, true);
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      return give(place, found->second.access);
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      return give(place, memory.exportable);
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      return give(place, memory.properties.allocFlags.gpuDirectRDMACapable != 0);
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
      return give(place, memory.properties.allocFlags.usage == CU_MEM_CREATE_USAGE_HW_DECOMPRESS);
    default:
      return give(place, false);
  }
}

}  // namespace
}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return call(Needs::context, [&] {
    const auto* const found = mapping_around(address);
    if (found == nullptr) return CUDA_ERROR_NOT_FOUND;
    if (start != nullptr) *start = found->first;
    if (bytes != nullptr) *bytes = found->second.memory->bytes;
    return CUDA_SUCCESS;
  });
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  return call(Needs::start, [&] {
    return give_attribute(address, attribute, value) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
}

// NOLINTNEXTLINE(readability-non-const-parameter): cuda.h's signature.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  if (state().started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  const std::scoped_lock lock(state().mutex);
  for (unsigned i = 0; i < count; ++i) {
    if (mapping_around(address) != nullptr) {
      give_attribute(address, attributes[i], values[i]);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_HOST_POINTER) {
      give(values[i], address);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
      give<unsigned>(values[i],
                     is_pinned(reinterpret_cast<void*>(address)) ? CU_MEMORYTYPE_HOST : 0);
    } else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) {
      give<int>(values[i], CU_DEVICE_INVALID);
    }
  }
  return CUDA_SUCCESS;
}

// As the real driver answers for virtual memory.
CUresult cuPointerSetAttribute(const void* /*value*/, CUpointer_attribute /*attribute*/,
                               CUdeviceptr /*address*/) {
  return CUDA_ERROR_NOT_SUPPORTED;
}
