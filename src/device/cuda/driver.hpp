#pragma once

#include <cuda.h>

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <variant>

#include "base/lifetime.hpp"
#include "base/mutex.hpp"
#include "device/gate.hpp"
#include "device/no_gpu.hpp"

namespace vramp::detail {

// cuda.h renames some of these (cuCtxPushCurrent is cuCtxPushCurrent_v2). The member, its type and
// the symbol all follow that renaming, so they cannot disagree.
#define VRAMP_DRIVER_FUNCTIONS(X)      \
  X(cuInit)                            \
  X(cuDriverGetVersion)                \
  X(cuDeviceGet)                       \
  X(cuDeviceGetCount)                  \
  X(cuDeviceGetName)                   \
  X(cuDeviceGetUuid)                   \
  X(cuDeviceTotalMem)                  \
  X(cuDeviceGetDefaultMemPool)         \
  X(cuDeviceGetAttribute)              \
  X(cuDeviceCanAccessPeer)             \
  X(cuDevicePrimaryCtxRetain)          \
  X(cuDevicePrimaryCtxGetState)        \
  X(cuCtxEnablePeerAccess)             \
  X(cuCtxDisablePeerAccess)            \
  X(cuCtxGetCurrent)                   \
  X(cuCtxGetDevice)                    \
  X(cuCtxGetFlags)                     \
  X(cuCtxGetId)                        \
  X(cuCtxPushCurrent)                  \
  X(cuCtxPopCurrent)                   \
  X(cuCtxSynchronize)                  \
  X(cuThreadExchangeStreamCaptureMode) \
  X(cuMemGetInfo)                      \
  X(cuMemGetAllocationGranularity)     \
  X(cuMemAddressReserve)               \
  X(cuMemAddressFree)                  \
  X(cuMemCreate)                       \
  X(cuMemRelease)                      \
  X(cuMemRetainAllocationHandle)       \
  X(cuMemMap)                          \
  X(cuMemUnmap)                        \
  X(cuMemSetAccess)                    \
  X(cuMemExportToShareableHandle)      \
  X(cuMemImportFromShareableHandle)    \
  X(cuMemPoolCreate)                   \
  X(cuMemPoolDestroy)                  \
  X(cuMemPoolSetAttribute)             \
  X(cuMemPoolGetAttribute)             \
  X(cuMemPoolTrimTo)                   \
  X(cuMemAllocFromPoolAsync)           \
  X(cuMemFreeAsync)                    \
  X(cuMemFree)                         \
  X(cuUserObjectCreate)                \
  X(cuUserObjectRelease)               \
  X(cuGraphRetainUserObject)           \
  X(cuMemHostRegister)                 \
  X(cuMemHostUnregister)               \
  X(cuMemHostGetDevicePointer)         \
  X(cuMemGetAddressRange)              \
  X(cuPointerGetAttributes)            \
  X(cuModuleLoadData)                  \
  X(cuModuleUnload)                    \
  X(cuModuleGetFunction)               \
  X(cuLaunchKernel)                    \
  X(cuStreamIsCapturing)               \
  X(cuMemcpyHtoDAsync)                 \
  X(cuMemcpyDtoHAsync)                 \
  X(cuMemcpyDtoDAsync)                 \
  X(cuMemcpyPeerAsync)                 \
  X(cuMemcpy3DPeerAsync)               \
  X(cuMemsetD8Async)                   \
  X(cuStreamCreate)                    \
  X(cuStreamDestroy)                   \
  X(cuStreamGetCtx)                    \
  X(cuStreamGetId)                     \
  X(cuStreamQuery)                     \
  X(cuStreamSynchronize)               \
  X(cuStreamWaitValue64)               \
  X(cuStreamWriteValue64)              \
  X(cuIpcGetMemHandle)                 \
  X(cuIpcOpenMemHandle)                \
  X(cuIpcCloseMemHandle)               \
  X(cuIpcGetEventHandle)               \
  X(cuStreamWaitEvent)                 \
  X(cuEventCreate)                     \
  X(cuEventDestroy)                    \
  X(cuEventRecord)                     \
  X(cuEventQuery)                      \
  X(cuEventSynchronize)

/// The driver's own function, even under the preload library; null if there is no such function or
/// no driver. It does not start the driver.
void* own_lookup(const char* symbol);

/// The same in a `library` from dlopen(), which may be null.
void* own_lookup_in(void* library, const char* symbol);

/// Whether this thread is in the middle of one.
bool is_own_lookup() noexcept;

/// "CUDA_ERROR_OUT_OF_MEMORY (out of memory)".
std::string describe(CUresult result);

/// The entry points of libcuda.so.1, found at run time so that vramp also runs without it.
struct Driver {
// NOLINTNEXTLINE(bugprone-macro-parentheses): it declares a member.
#define VRAMP_DECLARE(name) decltype(&::name) name = nullptr;
  VRAMP_DRIVER_FUNCTIONS(VRAMP_DECLARE)
#undef VRAMP_DECLARE

  /// cuStreamGetCaptureInfo_v2, which every driver has and which CUDA 13's header leaves out.
  CUresult (*get_capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t*, CUgraph*,
                               const CUgraphNode**, std::size_t*) = nullptr;

  /// cuMemcpyBatchAsync_v2; null before driver 580.
  CUresult (*copy_batch)(void* const*, const void* const*, const std::size_t*, std::size_t,
                         const int*, const std::size_t*, std::size_t, CUstream) = nullptr;

  /// cuCtxSetFlags and cuCtxRecordEvent; null before drivers 530 and 555.
  CUresult (*set_context_flags)(unsigned) = nullptr;
  CUresult (*record_all_work)(CUcontext, CUevent) = nullptr;

  /// Loads and starts the driver. Throws Error (forked).
  static std::variant<Driver, NoGpu> start();
};

/// One GPU's primary context, and the way to call the driver in it. Thread-safe.
class Context {
 public:
  Context(const Driver& driver, CUdevice device, std::string name);

  [[nodiscard]] const Driver& driver() const noexcept { return driver_; }
  [[nodiscard]] CUdevice device() const noexcept { return device_; }

  /// Calls `function` through the gate with the context current, then restores the thread's own. A
  /// graph that the program is capturing on another stream neither forbids the call nor is ruined
  /// by it.
  template <class Function, class... Args>
  CUresult attempt(Function Driver::* function, Args... args) {
    const GatePass pass;
    if (!pass.granted()) return CUDA_ERROR_DEINITIALIZED;
    if (const CUresult entered = enter(); entered != CUDA_SUCCESS) return entered;
    CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_RELAXED;
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    const CUresult result = (driver_.*function)(args...);
    driver_.cuThreadExchangeStreamCaptureMode(&mode);
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
    return result;
  }

  /// attempt() for a function that no capture forbids, when the caller has a pass at the gate. It
  /// is several times cheaper while the context is current, as it is in a program's own threads.
  template <class Function, class... Args>
  CUresult attempt_quickly(Function Driver::* function, Args... args) {
    CUcontext current = nullptr;
    driver_.cuCtxGetCurrent(&current);
    return current != nullptr && current == context_ ? (driver_.*function)(args...)
                                                     : attempt(function, args...);
  }

  /// attempt(), which throws "cannot `action` on cuda:0: ..." if it fails.
  template <class Function, class... Args>
  void call(std::string_view action, Function Driver::* function, Args... args) {
    check(attempt(function, args...), action);
  }

  /// attempt() for destructors. It does nothing once the driver may be gone: in a forked child, or
  /// while the process exits. Returns whether it succeeded.
  template <class Function, class... Args>
  bool release(Function Driver::* function, Args... args) noexcept {
    return driver_is_there() && note_release(attempt(function, args...));
  }

  /// Pins host memory until unpin(), even across a reset of the context.
  void pin(std::span<std::byte> memory);
  void unpin(std::span<std::byte> memory) noexcept;

  /// Changes when the program resets the context, as cudaDeviceReset does. That destroys the
  /// context's streams, events and modules, but not virtual memory or pools. See Renewable.
  std::uint64_t generation() noexcept;

  void check(CUresult result, std::string_view action) const;

  /// Makes the context current, until the caller pops it.
  CUresult enter();

  /// Null, and it is not started, unless somebody in this process has done that.
  CUcontext if_active();

 private:
  /// Starts the context if this is its first use, or the first after a reset.
  CUresult retain();
  [[nodiscard]] bool has_same_generation() const;
  [[nodiscard]] bool driver_is_there() const noexcept {
    return !guard_.inherited() && !process_exiting();
  }
  [[nodiscard]] bool note_release(CUresult result) const noexcept;

  Driver driver_;
  CUdevice device_;
  std::string name_;
  ForkGuard guard_;
  Mutex start_mutex_;
  std::atomic<CUcontext> context_{nullptr};
  std::atomic<std::uint64_t> generation_{0};  // The driver's id for the context.
  std::map<std::byte*, std::size_t> pinned_ GUARDED_BY(start_mutex_);
};

inline CUdeviceptr device_pointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

}  // namespace vramp::detail
