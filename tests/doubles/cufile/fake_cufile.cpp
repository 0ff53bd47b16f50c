// As much of NVIDIA's libcufile as the engine gds uses, over the fake driver. VRAMP_GDS_LIBRARY
// selects it. With FAKE_CUFILE_REFUSES it takes no file, as the real one without udev.

#include <cufile.h>
#include <fcntl.h>
#include <unistd.h>

#include <string>
#include <vector>

namespace {

constexpr CUfileError_t kDone{CU_FILE_SUCCESS, CUDA_SUCCESS};

int descriptor_of(CUfileHandle_t handle) {
  return static_cast<int>(reinterpret_cast<std::intptr_t>(handle));
}
bool is_on_gpu(const void* address) { return reinterpret_cast<CUdeviceptr>(address) >> 60U != 0; }

}  // namespace

CUfileError_t cuFileDriverOpen() { return kDone; }
CUfileError_t cuFileBufRegister(const void* /*base*/, size_t /*bytes*/, int /*flags*/) {
  return kDone;
}
CUfileError_t cuFileBufDeregister(const void* /*base*/) { return kDone; }

CUfileError_t cuFileHandleRegister(CUfileHandle_t* handle, CUfileDescr_t* description) {
  if (description->type != CU_FILE_HANDLE_TYPE_OPAQUE_FD ||
      getenv("FAKE_CUFILE_REFUSES") != nullptr)
    return {CU_FILE_HANDLE_NOT_REGISTERED, CUDA_SUCCESS};
  const int fd = description->handle.fd;
  const std::intptr_t buffered = open(("/proc/self/fd/" + std::to_string(fd)).c_str(),
                                      (fcntl(fd, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
  *handle = reinterpret_cast<void*>(buffered);
  return kDone;
}

void cuFileHandleDeregister(CUfileHandle_t handle) { close(descriptor_of(handle)); }

ssize_t cuFileRead(CUfileHandle_t handle, void* base, size_t bytes, off_t offset, off_t skip) {
  char* const target = static_cast<char*>(base) + skip;
  if (!is_on_gpu(base)) return pread(descriptor_of(handle), target, bytes, offset);
  std::vector<char> between(bytes);
  const ssize_t count = pread(descriptor_of(handle), between.data(), bytes, offset);
  if (count <= 0) return count;
  cuMemcpyHtoDAsync(reinterpret_cast<CUdeviceptr>(target), between.data(),
                    static_cast<size_t>(count), nullptr);
  cuStreamSynchronize(nullptr);
  return count;
}

ssize_t cuFileWrite(CUfileHandle_t handle, const void* base, size_t bytes, off_t offset,
                    off_t skip) {
  const char* const source = static_cast<const char*>(base) + skip;
  if (!is_on_gpu(base)) return pwrite(descriptor_of(handle), source, bytes, offset);
  std::vector<char> between(bytes);
  cuMemcpyDtoHAsync(between.data(), reinterpret_cast<CUdeviceptr>(source), bytes, nullptr);
  cuStreamSynchronize(nullptr);
  return pwrite(descriptor_of(handle), between.data(), bytes, offset);
}
