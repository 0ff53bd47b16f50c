// Start-up, devices, contexts, and the fake's controls.

#include <unistd.h>

#include <array>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <sstream>
#include <string>

#include "doubles/fake_driver.hpp"
#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

std::array<CUdevice, kGpus> primary_contexts{0, 1};  // A context is the address of its ordinal.
thread_local std::array<CUcontext, 16> context_stack{};
thread_local std::size_t context_depth = 0;

CUdevice current_ordinal() {
  return *reinterpret_cast<CUdevice*>(context_stack.at(context_depth - 1));
}
int gpu_of(CUdevice ordinal) { return state().visible.at(static_cast<std::size_t>(ordinal)); }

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

int current_gpu() { return gpu_of(current_ordinal()); }

CUresult call(Needs needs, const std::function<CUresult()>& body) {
  State& driver = state();
  require(driver.started_by == getpid(), "cuInit comes first, and no call follows a fork");
  require(needs == Needs::start || context_depth > 0, "a context is current");
  wait_while_locked();
  const std::scoped_lock lock(driver.mutex);
  ++driver.calls;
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
         driver.pinned.size() + driver.streams_and_events.size() + driver.pools_and_user_objects;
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
  std::istringstream list(setting != nullptr ? setting : "0,1");
  for (int gpu = 0; list >> gpu && gpu >= 0 && gpu < kGpus; list.ignore())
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
  return answer(value, 1);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice /*device*/) { return answer(bytes, capacity()); }

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, static_cast<std::size_t>(length), "Fake GPU %d", gpu_of(device));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  CUuuid made{};
  std::memset(made.bytes, 0xA0 + gpu_of(device), sizeof made.bytes);
  return answer(uuid, made);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call(Needs::start, [&] {
    *context = reinterpret_cast<CUcontext>(&primary_contexts.at(static_cast<std::size_t>(device)));
    if (state().active_contexts.insert(device).second) join_processes();
    return CUDA_SUCCESS;
  });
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
