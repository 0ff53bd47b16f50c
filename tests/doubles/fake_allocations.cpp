// Plain and managed allocations, legacy handles, and looking functions up by name.

#include <dlfcn.h>
#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "doubles/fake_state.hpp"

using namespace fake_cuda;

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  return call(Needs::context, [&] {
    if (bytes == 0) return CUDA_ERROR_INVALID_VALUE;
    *address = map_new_memory(bytes);
    if (*address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
    state().plain_allocations.insert(*address);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t bytes, unsigned /*flags*/) {
  const CUresult result = cuMemAlloc(address, bytes);
  return result != CUDA_SUCCESS ? result : call(Needs::context, [&] {
    state().mappings[*address].memory->set_trait("managed");
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcGetMemHandle(CUipcMemHandle* handle, CUdeviceptr address) {
  return call(Needs::context, [&] {
    if (!state().plain_allocations.contains(address)) return CUDA_ERROR_INVALID_VALUE;
    Memory& memory = *state().mappings[address].memory;
    memory.set_trait("imported");
    std::snprintf(handle->reserved, sizeof handle->reserved, "/proc/%d/fd/%d", getpid(), memory.fd);
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcOpenMemHandle(CUdeviceptr* address, CUipcMemHandle handle, unsigned /*flags*/) {
  return call(Needs::context, [&] {
    const std::string path = handle.reserved;
    if (path.starts_with("/proc/" + std::to_string(getpid()) + "/"))
      return CUDA_ERROR_INVALID_CONTEXT;
    const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
    *address = map_file(fd, std::filesystem::file_size(path));
    state().mappings[*address].memory->set_trait("imported");
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return call(Needs::context_and_never_fails, [&] {
    require(state().mappings.erase(address) == 1, "only an open handle is closed");
    state().reservations.erase(address);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* bytes, CUdeviceptr address) {
  return call(Needs::context, [&] {
    const auto& [found, mapping] = *std::prev(state().mappings.upper_bound(address));
    if (start != nullptr) *start = found;
    if (bytes != nullptr) *bytes = mapping.memory->bytes;
    return CUDA_SUCCESS;
  });
}

// NOLINTNEXTLINE(readability-non-const-parameter): cuda.h's signature.
CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  if (state().started_by != getpid()) return CUDA_ERROR_NOT_INITIALIZED;
  const std::scoped_lock lock(state().mutex);
  const auto after = state().reservations.upper_bound(address);
  if (after == state().reservations.begin()) return CUDA_SUCCESS;
  const auto [start, bytes] = *std::prev(after);
  if (address >= start + bytes) return CUDA_SUCCESS;
  const int gpu = std::prev(state().mappings.upper_bound(address))->second.memory->gpu;
  for (unsigned i = 0; i < count; ++i) {
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
      *static_cast<unsigned*>(values[i]) = CU_MEMORYTYPE_DEVICE;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
      *static_cast<int*>(values[i]) = state().visible.at(0) == gpu ? 0 : 1;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
      *static_cast<CUdeviceptr*>(values[i]) = start;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
      *static_cast<std::size_t*>(values[i]) = bytes;
  }
  return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char* name, void** function, int /*version*/, cuuint64_t /*flags*/,
                          CUdriverProcAddressQueryResult* /*status*/) {
  // The real driver does not ask dlsym, which the preload library has replaced.
  const auto look_up =
      reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  *function = look_up(self, (std::string(name) + "_v2").c_str());
  if (*function == nullptr) *function = look_up(self, name);
  return *function != nullptr ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}
