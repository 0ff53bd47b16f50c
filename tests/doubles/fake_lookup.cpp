// Looking functions up by name, and the forms for which a null stream is the thread's own.

#include <dlfcn.h>

#include <string>

#include "doubles/fake_state.hpp"

namespace {

CUstream of_thread(CUstream stream) { return stream != nullptr ? stream : CU_STREAM_PER_THREAD; }

}  // namespace

CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult* /*status*/) {
  // The real driver does not ask dlsym, which the preload library has replaced.
  const auto look_up =
      reinterpret_cast<decltype(&dlsym)>(dlvsym(RTLD_NEXT, "dlsym", "GLIBC_2.2.5"));
  void* self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  const bool is_per_thread = flags == CU_GET_PROC_ADDRESS_PER_THREAD_DEFAULT_STREAM;
  for (const char* suffix :
       {version >= 99000 ? "_v9" : "_v2", "_v2", is_per_thread ? "_ptsz" : "", ""}) {
    *function = look_up(self, (std::string(name) + suffix).c_str());
    if (*function != nullptr) return CUDA_SUCCESS;
  }
  return CUDA_ERROR_NOT_FOUND;
}

extern "C" {

// A version that a later CUDA might bring.
CUresult cuMemFree_v9() { return CUDA_SUCCESS; }

CUresult cuMemAllocAsync_ptsz(CUdeviceptr* address, size_t bytes, CUstream stream) {
  return cuMemAllocAsync(address, bytes, of_thread(stream));
}

CUresult cuMemFreeAsync_ptsz(CUdeviceptr address, CUstream stream) {
  return cuMemFreeAsync(address, of_thread(stream));
}

CUresult cuMemsetD8Async_ptsz(CUdeviceptr target, unsigned char value, size_t bytes,
                              CUstream stream) {
  return cuMemsetD8Async(target, value, bytes, of_thread(stream));
}

CUresult cuStreamQuery_ptsz(CUstream stream) { return cuStreamQuery(of_thread(stream)); }
CUresult cuStreamSynchronize_ptsz(CUstream stream) {
  return cuStreamSynchronize(of_thread(stream));
}

CUresult cuLaunchKernel_ptsz(CUfunction function, unsigned blocks, unsigned rows, unsigned layers,
                             unsigned threads, unsigned thread_rows, unsigned thread_layers,
                             unsigned shared_bytes, CUstream stream, void** parameters,
                             void** extra) {
  return cuLaunchKernel(function, blocks, rows, layers, threads, thread_rows, thread_layers,
                        shared_bytes, of_thread(stream), parameters, extra);
}
}
