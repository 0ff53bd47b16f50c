#include "program/contexts.hpp"

#include <set>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "device/waiting.hpp"
#include "program/program.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

struct OwnContexts {
  Mutex mutex;
  std::set<CUcontext> all GUARDED_BY(mutex);
};

/// By an event, since a thread that was left behind in cuCtxSynchronize would hold up the gate.
void await_context(const Driver& driver, CUcontext context, const Deadline& deadline) {
  const auto record_all = driver.record_all_work;
  CUevent event = nullptr;
  CUresult result = record_all != nullptr ? driver.cuCtxPushCurrent(context) : CUDA_ERROR_NOT_FOUND;
  std::exception_ptr failure;
  if (result == CUDA_SUCCESS) {
    result = driver.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING);
    if (result == CUDA_SUCCESS) result = record_all(context, event);
    failure = failure_of([&] {
      if (result != CUDA_SUCCESS) return;
      poll_until([&] { return (result = driver.cuEventQuery(event)) != CUDA_ERROR_NOT_READY; },
                 "its queued work", deadline);
    });
    if (event != nullptr) driver.cuEventDestroy(event);
    driver.cuCtxPopCurrent(&context);
  }
  if (failure) std::rethrow_exception(failure);
  if (result == CUDA_SUCCESS) return;
  throw Error(Errc::device_failure, "cuda",
              text("its queued work cannot finish: {}", describe(result)));
}

}  // namespace

const Driver& started_driver() { return context_of(survey_gpus().gpus.at(0)->backend()).driver(); }

void add_own_context(CUcontext context) {
  auto& contexts = process_local<OwnContexts>();
  const MutexLock lock(contexts.mutex);
  contexts.all.insert(context);
}

bool remove_own_context(CUcontext context) {
  auto& contexts = process_local<OwnContexts>();
  const MutexLock lock(contexts.mutex);
  return contexts.all.erase(context) > 0;
}

CUcontext current_context() {
  CUcontext current = nullptr;
  started_driver().cuCtxGetCurrent(&current);
  return current;
}

Device* gpu_of_current_context() {
  const Driver& driver = started_driver();
  CUdevice device = 0;
  unsigned long long id = 0;  // A context that has been reset has a device, but no id.
  if (driver.cuCtxGetDevice(&device) != CUDA_SUCCESS ||
      driver.cuCtxGetId(current_context(), &id) != CUDA_SUCCESS)
    return nullptr;
  return survey_gpus().gpus.at(static_cast<std::size_t>(device));
}

Device* gpu_of_current_primary_context() {
  Device* const gpu = gpu_of_current_context();
  auto* const current = current_context();
  auto& contexts = process_local<OwnContexts>();
  const MutexLock lock(contexts.mutex);
  return contexts.all.contains(current) ? nullptr : gpu;
}

bool has_own_contexts() {
  auto& contexts = process_local<OwnContexts>();
  const MutexLock lock(contexts.mutex);
  return !contexts.all.empty();
}

std::vector<Device*> gpus_in_use() {
  std::vector<Device*> gpus = survey_gpus().gpus;
  if (!has_own_contexts())
    std::erase_if(gpus,
                  [](Device* gpu) { return context_of(gpu->backend()).if_active() == nullptr; });
  return gpus;
}

void await_all_gpu_work(const Deadline& deadline) {
  auto& contexts = process_local<OwnContexts>();
  MutexLock lock(contexts.mutex);
  std::set<CUcontext> all = contexts.all;
  lock.unlock();
  for (Device* gpu : survey_gpus().gpus) {
    if (CUcontext primary = context_of(gpu->backend()).if_active()) all.insert(primary);
  }
  for (CUcontext context : all) await_context(started_driver(), context, deadline);
}

}  // namespace vramp::detail
