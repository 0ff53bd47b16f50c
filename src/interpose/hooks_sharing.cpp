// Follows what the program holds that a checkpoint would refuse, or that could not be restored.

#include "interpose/hook.hpp"

namespace vramp::detail {
namespace {

/// For a call that puts a new object where its first argument points.
template <const Obstacle& Kind, Owner Whose = Owner::context>
CUresult hook_makes(const DriverCall& call) {
  return call.argument(0) != 0 ? note_obstacle_after(call, call.result(), Kind, Whose)
                               : call.proceed();
}

/// For a call that shares the object in its second argument.
template <const Obstacle& Kind, Owner Whose = Owner::context>
CUresult hook_shares(const DriverCall& call) {
  return note_obstacle_after(call, call.argument(1), Kind, Whose);
}

/// Likewise for the allocation around that address.
CUresult hook_lends_address(const DriverCall& call) {
  const auto block = program_block_around(call.argument(1));
  CUdeviceptr start = block ? block->start() : call.argument(1);
  if (!block) started_driver().cuMemGetAddressRange(&start, nullptr, call.argument(1));
  return note_obstacle_after(call, start, kLentMemory, Owner::process);
}

/// For a tie whose end vramp does not follow.
template <const Obstacle& Kind>
CUresult hook_ties(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) note_lasting_obstacle(Kind);
  return result;
}

constexpr std::array kSharingHooks{
    Hook{"cuMemAllocManaged", hook_makes<kManagedMemory>},
    Hook{"cuMemGetHandleForAddressRange", hook_lends_address},
    Hook{"cuMemPoolExportToShareableHandle", hook_shares<kSharedPool, Owner::process>},
    Hook{"cuMemPoolImportFromShareableHandle", hook_makes<kSharedPool, Owner::process>},
    Hook{"cuLogicalEndpointCreate", hook_ties<kLentMemory>},
    Hook{"cuLogicalEndpointImport", hook_ties<kImportedMemory>},

    Hook{"cuImportExternalMemory", hook_makes<kImportedMemory>},
    Hook{"cuDestroyExternalMemory", end_object},
    Hook{"cuImportExternalSemaphore", hook_makes<kGraphicsResource>},
    Hook{"cuDestroyExternalSemaphore", end_object},
    Hook{"cuGraphicsGLRegisterBuffer", hook_makes<kGraphicsResource>},
    Hook{"cuGraphicsGLRegisterImage", hook_makes<kGraphicsResource>},
    Hook{"cuGraphicsEGLRegisterImage", hook_makes<kGraphicsResource>},
    Hook{"cuGraphicsVDPAURegisterOutputSurface", hook_makes<kGraphicsResource>},
    Hook{"cuGraphicsVDPAURegisterVideoSurface", hook_makes<kGraphicsResource>},
    Hook{"cuGraphicsUnregisterResource", end_object},
    Hook{"cuStreamBeginCaptureToCig", hook_ties<kGraphicsResource>},
};

}  // namespace

std::span<const Hook> sharing_hooks() { return kSharingHooks; }

CUresult note_obstacle_after(const DriverCall& call, const Word& object, const Obstacle& kind,
                             Owner owner) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  const HeldObstacle obstacle{&kind, owner == Owner::context ? current_context() : nullptr};
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  if (!held.obstacles.contains(object)) held.obstacles.emplace(object, obstacle);
  return result;
}

// The entry goes first, since another thread may get the same value as soon as it is free.
CUresult end_object(const DriverCall& call) {
  auto& held = process_local<Holdings>();
  MutexLock lock(held.mutex);
  auto entry = held.obstacles.extract(call.argument(0));
  auto charge = held.charges.extract(call.argument(0));
  lock.unlock();
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) return result;
  lock.lock();
  held.obstacles.insert(std::move(entry));
  held.charges.insert(std::move(charge));
  return result;
}

}  // namespace vramp::detail
