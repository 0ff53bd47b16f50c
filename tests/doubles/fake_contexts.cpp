// Start-up, devices, contexts, and the fake's controls.

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>

#include "doubles/fake_driver.hpp"
#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

// A context is the address of its ordinal.
std::array<CUdevice, kMostGpus> primary_contexts{0, 1, 2, 3};
thread_local std::array<CUcontext, 16> context_stack{};
thread_local std::size_t context_depth = 0;

CUdevice current_ordinal() {
  return *reinterpret_cast<CUdevice*>(context_stack.at(context_depth - 1));
}

// These are read without the lock. An id is 0 while the context is not active.
std::array<std::atomic<std::uint64_t>, kMostGpus> context_ids{};
std::array<std::atomic<unsigned>, kMostGpus> context_flags{};

std::atomic<std::uint64_t>& id_of(CUdevice ordinal) {
  return context_ids.at(static_cast<std::size_t>(ordinal));
}

/// A real context maps that device, and NVML alone does not.
void show_context_in_maps() {
  const int fd = memfd_create("/dev/nvidia-uvm", MFD_CLOEXEC);
  require(mmap(nullptr, 4096, PROT_NONE, MAP_SHARED, fd, 0) != MAP_FAILED,
          "the fake has descriptors left");
  close(fd);
}

template <class T>
CUresult answer(T* out, T value) {
  return call(Needs::start, [&] {
    *out = value;
    return CUDA_SUCCESS;
  });
}

}  // namespace

State& state() {
  static auto* const only = new State;
  return *only;
}

void require(bool kept, const char* rule) {
  if (kept) return;
  std::fprintf(stderr, "fake CUDA driver: broken rule: %s\n", rule);
  std::abort();
}

int gpu_count() {
  const char* setting = std::getenv("FAKE_CUDA_GPUS");
  return setting != nullptr ? std::min(std::stoi(setting), kMostGpus) : 2;
}

int gpu_of(CUdevice ordinal) { return state().visible.at(static_cast<std::size_t>(ordinal)); }
bool can_be_peers() { return std::getenv("FAKE_CUDA_PEERS") != nullptr; }
int current_gpu() { return gpu_of(current_ordinal()); }

CUresult call(Needs needs, const std::function<CUresult()>& body) {
  State& driver = state();
  require(driver.started_by == getpid(), "cuInit comes first, and no call follows a fork");
  require(needs == Needs::start || context_depth > 0, "a context is current");
  wait_while_locked();
  const std::scoped_lock lock(driver.mutex);
  meet_workers_fault();
  ++driver.calls;
  if (needs != Needs::start && id_of(current_ordinal()) == 0)
    return CUDA_ERROR_CONTEXT_IS_DESTROYED;
  if (needs == Needs::context_and_never_fails || driver.calls_until_failure == 0) return body();
  driver.failure_injected = --driver.calls_until_failure == 0;
  return driver.failure_injected ? CUDA_ERROR_OUT_OF_MEMORY : body();
}

}  // namespace fake_cuda

using namespace fake_cuda;

void fake_cuda_fail_call(int nth) {
  const std::scoped_lock lock(state().mutex);
  state().calls_until_failure = nth;
  state().failure_injected = false;
}

bool fake_cuda_failure_was_injected() {
  const std::scoped_lock lock(state().mutex);
  return state().failure_injected;
}

std::size_t fake_cuda_live_objects() {
  State& driver = state();
  const std::scoped_lock lock(driver.mutex);
  return driver.reservations.size() + driver.handles.size() + driver.mappings.size() +
         driver.pinned.size() + driver.streams_and_events.size() + driver.modules.size() +
         driver.pools_and_user_objects;
}

std::size_t fake_cuda_calls() {
  const std::scoped_lock lock(state().mutex);
  return state().calls;
}

CUresult cuInit(unsigned /*flags*/) {
  if (std::getenv("FAKE_CUDA_MISMATCHED") != nullptr) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  State& driver = state();
  if (driver.started_by != 0) {
    return driver.started_by == getpid() ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
  }
  const char* setting = std::getenv("CUDA_VISIBLE_DEVICES");
  std::istringstream list(setting != nullptr ? setting : "0,1,2,3");
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < gpu_count(); list.ignore())
    driver.visible.push_back(gpu);
  if (driver.visible.empty()) return CUDA_ERROR_NO_DEVICE;
  driver.started_by = getpid();
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY" : "CUDA_ERROR_OTHER";
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** meaning) {
  *meaning = "from the fake driver";
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  const char* setting = std::getenv("FAKE_CUDA_VERSION");
  *version = setting != nullptr ? std::stoi(setting) : 13000;
  return CUDA_SUCCESS;
}
CUresult cuDeviceGetCount(int* count) {
  return answer(count, static_cast<int>(state().visible.size()));
}
CUresult cuDeviceGet(CUdevice* device, int ordinal) { return answer(device, ordinal); }

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute /*attribute*/, CUdevice /*device*/) {
  wait_while_locked();
  *value = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  *can = can_be_peers() && device != peer ? 1 : 0;
  return CUDA_SUCCESS;
}

// Whether a real checkpoint survives peer access is not known, so here it does not.
CUresult cuCtxEnablePeerAccess(CUcontext peer, unsigned /*flags*/) {
  if (!can_be_peers()) return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
  return call(Needs::context, [&] {
    if (!state().peer_access.emplace(context_stack.at(context_depth - 1), peer).second)
      return CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
    state().traits.insert("imported");
    publish_own_memory();
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxDisablePeerAccess(CUcontext peer) {
  return call(Needs::context, [&] {
    if (state().peer_access.erase({context_stack.at(context_depth - 1), peer}) == 0)
      return CUDA_ERROR_PEER_ACCESS_NOT_ENABLED;
    state().traits.extract("imported");
    publish_own_memory();
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) { return answer(bytes, capacity()); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, static_cast<std::size_t>(length), "Fake GPU %d", gpu_of(device));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  CUuuid made{};
  std::memset(made.bytes, (is_another_machine() ? 0xB0 : 0xA0) + gpu_of(device), sizeof made.bytes);
  return answer(uuid, made);
}

// The fake has one context for each GPU, so this gives the primary one.
CUresult cuCtxCreate(CUcontext* context, CUctxCreateParams* /*parameters*/, unsigned /*flags*/,
                     CUdevice device) {
  const CUresult result = cuDevicePrimaryCtxRetain(context, device);
  return result == CUDA_SUCCESS ? cuCtxPushCurrent(*context) : result;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(Needs::start, [&] {
    *context = reinterpret_cast<CUcontext>(&primary_contexts.at(static_cast<std::size_t>(device)));
    if (!state().active_contexts.insert(device).second) return CUDA_SUCCESS;
    static std::uint64_t last_id = 0;
    id_of(device) = ++last_id;
    show_context_in_maps();
    join_processes();
    return CUDA_SUCCESS;
  });
}

// Virtual memory, pools and their blocks stay.
CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  return call(Needs::start, [&] {
    State& driver = state();
    const auto is_its = [gpu = gpu_of(device)](const auto& entry) { return entry.second == gpu; };
    for (const auto& queue : driver.queues) queue->run_until(queue->end());
    for (const CUdeviceptr address : std::set(driver.plain_allocations)) {
      if (driver.mappings[address].memory->gpu == gpu_of(device)) free_plain_allocation(address);
    }
    std::erase_if(driver.pinned, [&](const auto& range) {
      return driver.pinned_by[range.first] == gpu_of(device);
    });
    for (const auto& entry : driver.streams_and_events) {
      if (is_its(entry)) driver.lost_at_a_reset.push_back(entry.first);
    }
    std::erase_if(driver.streams_and_events, is_its);
    std::erase_if(driver.modules, is_its);
    forget_default_streams(gpu_of(device));
    driver.captures = 0;
    driver.active_contexts.erase(device);
    id_of(device) = 0;
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxGetId(CUcontext context, unsigned long long* id) {
  require(state().started_by == getpid(), "cuInit comes first, and no call follows a fork");
  *id = id_of(*reinterpret_cast<CUdevice*>(context));
  return *id != 0 ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

CUresult cuCtxGetFlags(unsigned* flags) {
  *flags = context_flags.at(static_cast<std::size_t>(current_ordinal()));
  return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
  context_flags.at(static_cast<std::size_t>(current_ordinal())) = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  if (context_depth > 0) --context_depth;
  return context != nullptr ? cuCtxPushCurrent(context) : CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  return call(Needs::start, [&] {
    *active = static_cast<int>(state().active_contexts.count(device));
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  require(context != nullptr && state().started_by == getpid(),
          "a context of this process is pushed");
  context_stack.at(context_depth++) = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  require(context_depth > 0, "only a pushed context is popped");
  *context = context_stack.at(--context_depth);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  wait_while_locked();
  *context = context_depth > 0 ? context_stack.at(context_depth - 1) : nullptr;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  wait_while_locked();
  if (context_depth == 0) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current_ordinal();
  return CUDA_SUCCESS;
}
