// The start and the end of the program's contexts.

#include "base/failure.hpp"
#include "device/account.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/program_events.hpp"
#include "device/discovery.hpp"
#include "interpose/hook.hpp"
#include "program/captures.hpp"
#include "program/frees.hpp"
#include "program/peer_access.hpp"
#include "suspend/footprint.hpp"
#include "suspend/locks.hpp"

namespace vramp::detail {
namespace {

/// A context that starts between a restore's check for room and the restore would lose that
/// process, so it starts under the GPU's lock. Its size is not known beforehand, so room is asked
/// for only once it has not fit.
CUresult start_context(const DriverCall& call, unsigned ordinal) {
  if (account() == nullptr || ordinal >= survey_gpus().gpus.size()) return call.proceed();
  Device& gpu = *survey_gpus().gpus[ordinal];
  const auto start = [&] {
    const auto locks = lock_gpus({gpu.uuid()}, Deadline::after(std::chrono::minutes(5)));
    CapCharge charge;
    if (failure_of([&] { charge = memory_cap().charge(gpu, kContextCharge); }))
      return CUDA_ERROR_OUT_OF_MEMORY;
    const CUresult result = call.proceed();
    if (result == CUDA_SUCCESS)
      note_charge_at(call.result(), std::move(charge), call.result<CUcontext>());
    return result;
  };
  const CUresult result = start();
  return result == CUDA_ERROR_OUT_OF_MEMORY && account()->await_room(gpu, kLargeContext) ? start()
                                                                                         : result;
}

CUresult hook_retain_context(const DriverCall& call) {
  const auto ordinal = call.argument<unsigned>(1);
  const std::vector<Device*>& gpus = survey_gpus().gpus;
  if (ordinal < gpus.size() && context_of(gpus[ordinal]->backend()).if_active() != nullptr)
    return call.proceed();
  return start_context(call, ordinal);
}

/// The GPU is the argument at `Position`.
template <std::size_t Position>
CUresult hook_create_context(const DriverCall& call) {
  const CUresult result = start_context(call, call.argument<unsigned>(Position));
  if (result != CUDA_SUCCESS) return result;
  note_current_context();
  add_own_context(call.result<CUcontext>());
  return result;
}

/// Frees and forgets what the driver takes with a context: not pools, their blocks or virtual
/// memory.
void end_context(CUcontext context) {
  if (context == nullptr) return;
  forget_captures_in(context);
  forget_handles_opened_in(context);
  forget_peer_access_of(context);
  remove_program_events_in(context);
  for (const ProgramBlock& block : remove_program_blocks_in(context)) {
    forget_obstacles_at(block.start());
    free_after_all_work(block);
  }
  forget_holdings_in(context);
  release_freed_memory();  // Frees that are still queued would otherwise start the context again.
}

CUresult hook_destroy_context(const DriverCall& call) {
  if (remove_own_context(call.argument<CUcontext>(0))) end_context(call.argument<CUcontext>(0));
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
  note_peer_access(current_context(), call.argument<CUcontext>(0), true);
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
  return result;
}

CUresult hook_disable_peer(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS)
    note_peer_access(current_context(), call.argument<CUcontext>(0), false);
  return result;
}

constexpr std::array kContextHooks{
    Hook{"cuDevicePrimaryCtxRetain", hook_retain_context},
    Hook{"cuCtxCreate_v2", hook_create_context<2>},
    Hook{"cuCtxCreate_v3", hook_create_context<4>},
    Hook{"cuCtxCreate_v4", hook_create_context<3>},
    Hook{"cuCtxDestroy", hook_destroy_context},
    Hook{"cuCtxDestroy_v2", hook_destroy_context},
    Hook{"cuDevicePrimaryCtxReset", hook_reset_context},
    Hook{"cuDevicePrimaryCtxReset_v2", hook_reset_context},
    Hook{"cuCtxEnablePeerAccess", hook_enable_peer},
    Hook{"cuCtxDisablePeerAccess", hook_disable_peer},
};

}  // namespace

std::span<const Hook> context_hooks() { return kContextHooks; }

}  // namespace vramp::detail
