// Plain and managed allocations, and legacy handles.

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <string>

#include "doubles/fake_state.hpp"

using namespace fake_cuda;

void fake_cuda::free_plain_allocation(CUdeviceptr address) {
  state().plain_allocations.erase(address);
  state().mappings.erase(address);
  state().reservations.erase(address);
}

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
    if (!path.starts_with("/proc/")) return CUDA_ERROR_INVALID_VALUE;
    const int fd = open(path.c_str(), O_RDWR | O_CLOEXEC);
    if (fd < 0) return CUDA_ERROR_INVALID_HANDLE;
    *address = map_file(fd, std::filesystem::file_size(path));
    state().mappings[*address].memory->set_trait("imported");
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcCloseMemHandle(CUdeviceptr address) {
  return call(Needs::context_and_never_fails, [&] {
    if (state().mappings.erase(address) == 0) return CUDA_ERROR_INVALID_VALUE;
    state().reservations.erase(address);
    return CUDA_SUCCESS;
  });
}
