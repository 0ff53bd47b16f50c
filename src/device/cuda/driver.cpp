#include "device/cuda/driver.hpp"

#include <dlfcn.h>
#include <unistd.h>

#include <algorithm>
#include <array>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

thread_local bool looking_up = false;

void* driver_library() {
  static std::atomic<void*> library{nullptr};
  if (library == nullptr) library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library;
}

/// What an agent needs beyond Driver. It cannot look them up when the time comes, since a thread
/// that waits at the gate in a library's constructor holds the loader's lock.
constexpr std::array kKeptSymbols{"cuCheckpointProcessGetState",
                                  "cuCheckpointProcessLock",
                                  "cuCheckpointProcessCheckpoint",
                                  "cuCheckpointProcessRestore",
                                  "cuCheckpointProcessUnlock",
                                  "cuDriverGetVersion",
                                  "cuGetErrorName",
                                  "cuGetErrorString"};
std::array<std::atomic<void*>, kKeptSymbols.size()> kept_functions;
std::atomic<bool> functions_are_kept{false};

void keep_functions() {
  for (std::size_t i = 0; i < kKeptSymbols.size(); ++i)
    kept_functions[i] = own_lookup(kKeptSymbols[i]);
  functions_are_kept = true;
}

template <class Function>
void resolve(const char* symbol, Function& function, const char*& missing) {
  function = reinterpret_cast<Function>(own_lookup(symbol));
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

  void* library = driver_library();
  if (library == nullptr) {
    return NoGpu{text("NVIDIA's driver is not installed ({})", dlerror()),
                 "Install it, or start the container with GPU access. Without it, only the device "
                 "'host' works."};
  }
  Driver driver;
  const char* missing = nullptr;
#define VRAMP_SYMBOL(name) #name
#define VRAMP_RESOLVE(name) resolve(VRAMP_SYMBOL(name), driver.name, missing);
  VRAMP_DRIVER_FUNCTIONS(VRAMP_RESOLVE)
#undef VRAMP_RESOLVE
#undef VRAMP_SYMBOL
  resolve("cuStreamGetCaptureInfo_v2", driver.get_capture_info, missing);
  driver.copy_batch =
      reinterpret_cast<decltype(driver.copy_batch)>(own_lookup("cuMemcpyBatchAsync_v2"));
  driver.set_context_flags =
      reinterpret_cast<decltype(driver.set_context_flags)>(own_lookup("cuCtxSetFlags"));
  driver.record_all_work =
      reinterpret_cast<decltype(driver.record_all_work)>(own_lookup("cuCtxRecordEvent"));
  if (missing != nullptr) {
    return NoGpu{text("NVIDIA's driver is too old: it has no {}", missing), "Update it.", true};
  }

  // This one alone is looked up as the program's are, so that under `vramp run` it starts the
  // agent.
  const auto start_driver = reinterpret_cast<decltype(driver.cuInit)>(dlsym(library, "cuInit"));
  const CUresult result = start_driver(0);
  if (result == CUDA_ERROR_NOT_INITIALIZED) throw forked_after_start();  // By another library.
  if (result == CUDA_ERROR_NO_DEVICE) {
    return NoGpu{"the driver shows this process no GPU",
                 "Check CUDA_VISIBLE_DEVICES, and that `nvidia-smi` lists one."};
  }
  if (result != CUDA_SUCCESS) {
    return NoGpu{text("NVIDIA's driver did not start: {}", describe(result)),
                 "See what `nvidia-smi` says; after a driver update, reboot. The device 'host' "
                 "needs no driver.",
                 is_fault(result)};
  }
  keep_functions();
  started_in = fork_generation();
  started = true;
  return driver;
}

void* own_lookup(const char* symbol) {
  const auto* const kept =
      std::find(kKeptSymbols.begin(), kKeptSymbols.end(), std::string_view(symbol));
  if (functions_are_kept && kept != kKeptSymbols.end())
    return kept_functions[static_cast<std::size_t>(kept - kKeptSymbols.begin())];
  return own_lookup_in(driver_library(), symbol);
}

void* own_lookup_in(void* library, const char* symbol) {
  looking_up = true;
  void* found = library != nullptr ? dlsym(library, symbol) : nullptr;
  looking_up = false;
  return found;
}

bool is_own_lookup() noexcept { return looking_up; }

std::string describe(CUresult result) {
  const auto words = [&](const char* symbol) {
    const auto get = reinterpret_cast<decltype(&cuGetErrorName)>(own_lookup(symbol));
    const char* found = nullptr;
    return get != nullptr && get(result, &found) == CUDA_SUCCESS ? found : nullptr;
  };
  const char* name = words("cuGetErrorName");
  const char* meaning = words("cuGetErrorString");
  return name != nullptr && meaning != nullptr ? text("{} ({})", name, meaning)
                                               : text("CUDA error {}", static_cast<int>(result));
}

Context::Context(const Driver& driver, CUdevice device, std::string name)
    : driver_(driver), device_(device), name_(std::move(name)) {}

bool Context::has_same_generation() const {
  if (context_ == nullptr) return false;
  unsigned long long id = 0;
  const CUresult result = driver_.cuCtxGetId(context_, &id);
  // Any other error is a fault of this same context, which the next call reports.
  return result == CUDA_SUCCESS ? id == generation_ : result != CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult Context::retain() {
  if (has_same_generation()) return CUDA_SUCCESS;
  const MutexLock lock(start_mutex_);
  if (has_same_generation()) return CUDA_SUCCESS;
  CUcontext context = nullptr;  // Retained for the life of the process.
  unsigned long long id = 0;
  CUresult result = driver_.cuDevicePrimaryCtxRetain(&context, device_);
  if (result == CUDA_SUCCESS) result = driver_.cuCtxGetId(context, &id);
  if (result != CUDA_SUCCESS) return result;
  watch_for_exit();
  driver_.cuCtxPushCurrent(context);
  for (const auto& [start, bytes] : pinned_) {
    result = driver_.cuMemHostRegister(start, bytes, CU_MEMHOSTREGISTER_PORTABLE);
    if (result != CUDA_SUCCESS) log(text("cannot pin memory after a reset: {}", describe(result)));
  }
  driver_.cuCtxPopCurrent(&context);
  generation_ = id;
  context_ = context;
  return CUDA_SUCCESS;
}

std::uint64_t Context::generation() noexcept {
  if (!driver_is_there()) return generation_;
  // If the context cannot be started again, the call that follows says so.
  if (const GatePass pass; pass.granted()) failure_of([&] { retain(); });
  return generation_;
}

void Context::pin(std::span<std::byte> memory) {
  call("pin host memory", &Driver::cuMemHostRegister, memory.data(), memory.size(),
       unsigned{CU_MEMHOSTREGISTER_PORTABLE});
  const MutexLock lock(start_mutex_);
  pinned_.emplace(memory.data(), memory.size());
}

void Context::unpin(std::span<std::byte> memory) noexcept {
  if (!driver_is_there()) return;
  release(&Driver::cuMemHostUnregister, memory.data());
  const MutexLock lock(start_mutex_);
  pinned_.erase(memory.data());
}

CUresult Context::enter() {
  const CUresult result = retain();
  return result == CUDA_SUCCESS ? driver_.cuCtxPushCurrent(context_) : result;
}

CUcontext Context::if_active() {
  unsigned flags = 0;
  int active = 0;
  check(driver_.cuDevicePrimaryCtxGetState(device_, &flags, &active), "examine the context");
  if (active == 0) return nullptr;
  check(retain(), "use the context");
  return context_;
}

void Context::check(CUresult result, std::string_view action) const {
  if (result == CUDA_SUCCESS) return;
  if (context_ == nullptr) {
    throw Error(Errc::device_failure, name_,
                text("cannot start a CUDA context on {}: {}", name_, describe(result)),
                "A context needs about 0.5 GiB of free GPU memory. See `nvidia-smi`.");
  }
  throw Error(Errc::device_failure, name_,
              text("cannot {} on {}: {}", action, name_, describe(result)));
}

bool Context::note_release(CUresult result) const noexcept {
  if (result == CUDA_SUCCESS) return true;
  log(text("a release on {} failed: {}", name_, describe(result)));
  return false;
}

}  // namespace vramp::detail
