#include "device/cuda/driver.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include "base/log.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

template <class Function>
void resolve(void* library, const char* symbol, Function& function, const char*& missing) {
  function = reinterpret_cast<Function>(dlsym(library, symbol));
  if (function == nullptr) missing = symbol;
}

/// Images often bring the driver's library, or the toolkit's stub, to machines that have no GPU.
bool is_fault(CUresult result) {
  if (result == CUDA_ERROR_SYSTEM_DRIVER_MISMATCH) return true;
  return result != CUDA_ERROR_STUB_LIBRARY && access("/dev/nvidiactl", F_OK) == 0;
}

Error forked_after_start() {
  return {Errc::forked, "cuda", "CUDA cannot be used in a child forked after its parent started it",
          "Start the child with the 'spawn' method, or fork before the first use of CUDA."};
}

}  // namespace

std::variant<Driver, NoGpu> Driver::start() {
  // Unlike the devices, this survives a fork: that is how a child knows.
  static std::atomic<bool> started{false};
  static std::atomic<std::uint32_t> started_in{0};
  if (started && started_in != fork_generation()) throw forked_after_start();

  void* library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (library == nullptr) {
    return NoGpu{
        text("NVIDIA's driver is not installed ({})", dlerror()),
        "Install it, or start the container with GPU access. The device 'host' needs none."};
  }
  Driver driver;
  const char* missing = nullptr;
#define VRAMP_SYMBOL(name) #name
#define VRAMP_RESOLVE(name) resolve(library, VRAMP_SYMBOL(name), driver.name, missing);
  VRAMP_DRIVER_FUNCTIONS(VRAMP_RESOLVE)
#undef VRAMP_RESOLVE
#undef VRAMP_SYMBOL
  resolve(library, "cuStreamGetCaptureInfo_v2", driver.get_capture_info, missing);
  if (missing != nullptr) {
    return NoGpu{text("NVIDIA's driver is too old: it has no {}", missing), "Update it.", true};
  }

  const CUresult result = driver.cuInit(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED) throw forked_after_start();  // By another library.
  if (result == CUDA_ERROR_NO_DEVICE) {
    return NoGpu{"the driver shows this process no GPU",
                 "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists one."};
  }
  if (result != CUDA_SUCCESS) {
    return NoGpu{text("NVIDIA's driver did not start: {}", driver.describe(result)),
                 "See what `nvidia-smi` says; after a driver update, reboot. The device 'host' "
                 "needs no driver.",
                 is_fault(result)};
  }
  started_in = fork_generation();
  started = true;
  return driver;
}

std::string Driver::describe(CUresult result) const {
  const char* name = nullptr;
  const char* meaning = nullptr;
  if (cuGetErrorName(result, &name) != CUDA_SUCCESS ||
      cuGetErrorString(result, &meaning) != CUDA_SUCCESS) {
    return text("CUDA error {}", static_cast<int>(result));
  }
  return text("{} ({})", name, meaning);
}

Context::Context(const Driver& driver, CUdevice device, std::string name)
    : driver_(driver), device_(device), name_(std::move(name)) {}

CUresult Context::enter() {
  if (context_ == nullptr) {
    const std::scoped_lock lock(start_mutex_);
    if (context_ == nullptr) {
      CUcontext context = nullptr;  // Retained for the life of the process.
      const CUresult result = driver_.cuDevicePrimaryCtxRetain(&context, device_);
      if (result != CUDA_SUCCESS) return result;
      watch_for_exit();
      context_ = context;
    }
  }
  return driver_.cuCtxPushCurrent(context_);
}

void Context::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  if (context_ == nullptr) {
    throw Error(Errc::device_failure, name_,
                text("cannot start a CUDA context on {}: {}", name_, driver_.describe(result)),
                "A context needs about 0.5 GiB of free GPU memory. See `nvidia-smi`.");
  }
  throw Error(Errc::device_failure, name_,
              text("cannot {} on {}: {}", action, name_, driver_.describe(result)));
}

bool Context::note_release(CUresult result) const noexcept {
  if (result == CUDA_SUCCESS) return true;
  log(text("a release on {} failed: {}", name_, driver_.describe(result)));
  return false;
}

}  // namespace vramp::detail
