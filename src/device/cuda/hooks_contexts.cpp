// The program's contexts, and waiting for the work in them.

#include <set>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/admission.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/hook.hpp"
#include "device/discovery.hpp"
#include "device/waiting.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Those that are not primary.
struct OwnContexts {
  std::mutex mutex;
  std::set<CUcontext> all;
};

/// How much a context takes is not known beforehand, so room is asked for only once it has not fit.
CUresult start_context(const DriverCall& call, Device& gpu) {
  constexpr std::size_t kLargeContext = std::size_t{768} << 20U;
  if (context_of(gpu.backend()).if_active() != nullptr) return call.proceed();
  CUresult result{};
  const auto start = [&] { admission()->between_restores(gpu, [&] { result = call.proceed(); }); };
  start();
  const bool has_room_now =
      result == CUDA_ERROR_OUT_OF_MEMORY && admission()->await_room(gpu, kLargeContext);
  if (has_room_now) start();
  return result;
}

CUresult hook_retain_context(const DriverCall& call) {
  const auto ordinal = call.argument<unsigned>(1);
  if (admission() == nullptr || ordinal >= survey_gpus().gpus.size()) return call.proceed();
  return start_context(call, *survey_gpus().gpus[ordinal]);
}

CUresult hook_create_context(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) note_current_context();
  auto& contexts = process_local<OwnContexts>();
  const std::scoped_lock lock(contexts.mutex);
  if (result == CUDA_SUCCESS) contexts.all.insert(call.result<CUcontext>());
  return result;
}

/// Frees and forgets what the driver takes with a context: not pools, their blocks or virtual
/// memory.
void end_context(CUcontext context) {
  if (context == nullptr) return;
  forget_captures_in(context);
  forget_handles_opened_in(context);
  for (const ProgramBlock& block : remove_program_blocks_in(context)) {
    forget_obstacles_at(block.start());
    free_after_all_work(block);
  }
  forget_obstacles_in(context);
  release_freed_memory();  // Frees that are still queued would otherwise start the context again.
}

CUresult hook_destroy_context(const DriverCall& call) {
  auto& contexts = process_local<OwnContexts>();
  std::unique_lock lock(contexts.mutex);
  const bool is_own = contexts.all.erase(call.argument<CUcontext>(0)) > 0;
  lock.unlock();
  if (is_own) end_context(call.argument<CUcontext>(0));
  return call.proceed();
}

/// A program often resets a context because it has failed, so no error here may stop that.
CUresult hook_reset_context(const DriverCall& call) {
  const std::vector<Device*>& gpus = survey_gpus().gpus;
  if (const auto ordinal = call.argument<unsigned>(0); ordinal < gpus.size())
    failure_of([&] { end_context(context_of(gpus[ordinal]->backend()).if_active()); });
  return call.proceed();
}

/// Virtual memory is open only to the GPUs that it names, whatever the contexts allow.
CUresult hook_enable_peer(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  note_lasting_obstacle("peer access between GPUs");
  const Driver& driver = started_driver();
  CUdevice peer = 0;
  CUdevice owner = 0;
  auto* owners_context = call.argument<CUcontext>(0);
  driver.cuCtxGetDevice(&peer);
  driver.cuCtxPushCurrent(owners_context);
  driver.cuCtxGetDevice(&owner);
  driver.cuCtxPopCurrent(&owners_context);
  Device& gpu = *survey_gpus().gpus.at(static_cast<std::size_t>(owner));
  add_peer(gpu.backend(), peer);
  renew_access(gpu);
  for (const ProgramBlock& block : imported_program_blocks()) {
    if (block.gpu == &gpu) gpu.backend().set_access(block.region, Access::read_write);
  }
  return result;
}

constexpr std::array kContextHooks{
    Hook{"cuDevicePrimaryCtxRetain", hook_retain_context},
    Hook{"cuCtxCreate_v2", hook_create_context},
    Hook{"cuCtxCreate_v3", hook_create_context},
    Hook{"cuCtxCreate_v4", hook_create_context},
    Hook{"cuCtxDestroy", hook_destroy_context},
    Hook{"cuCtxDestroy_v2", hook_destroy_context},
    Hook{"cuDevicePrimaryCtxReset", hook_reset_context},
    Hook{"cuDevicePrimaryCtxReset_v2", hook_reset_context},
    Hook{"cuCtxEnablePeerAccess", hook_enable_peer},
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

std::span<const Hook> context_hooks() { return kContextHooks; }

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
  const std::scoped_lock lock(contexts.mutex);
  return contexts.all.contains(current) ? nullptr : gpu;
}

bool has_own_contexts() {
  auto& contexts = process_local<OwnContexts>();
  const std::scoped_lock lock(contexts.mutex);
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
  std::unique_lock lock(contexts.mutex);
  std::set<CUcontext> all = contexts.all;
  lock.unlock();
  for (Device* gpu : survey_gpus().gpus) {
    if (CUcontext primary = context_of(gpu->backend()).if_active()) all.insert(primary);
  }
  for (CUcontext context : all) await_context(started_driver(), context, deadline);
}

}  // namespace vramp::detail
