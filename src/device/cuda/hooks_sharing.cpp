// Follows what the program holds that a checkpoint would refuse, or that could not be restored.

#include <cstdio>
#include <map>
#include <set>

#include "device/cuda/hook.hpp"

namespace vramp::detail {
namespace {

constexpr std::array kObstacles{"managed memory", "a legacy CUDA IPC handle",     kImportedMemory,
                                kExportedMemory,  "a resource of a graphics API", kLentMemory};
enum Obstacle : std::size_t { kManaged, kLegacyIpc, kImported, kExported, kGraphics, kLent };

struct Holdings {
  std::mutex mutex;
  const char* lasting_obstacle = nullptr;
  std::multimap<Word, const char*> obstacles;  // By address or handle.
  std::set<std::string> unmanaged;
};

/// Calls the driver, and if that succeeds `note`, with the holdings locked.
template <class Note>
CUresult noting(const DriverCall& call, Note note) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  auto& held = process_local<Holdings>();
  const std::scoped_lock lock(held.mutex);
  note(held);
  return result;
}

template <Obstacle Kind>
CUresult hook_makes(const DriverCall& call) {
  return noting(call,
                [&](Holdings& held) { held.obstacles.emplace(call.result(), kObstacles[Kind]); });
}

/// The second argument is then an obstacle until it ends.
template <Obstacle Kind>
CUresult hook_shares(const DriverCall& call) {
  return noting(call, [&](Holdings& held) {
    if (!held.obstacles.contains(call.argument(1)))
      held.obstacles.emplace(call.argument(1), kObstacles[Kind]);
  });
}

/// Likewise for the allocation around that address.
template <Obstacle Kind>
CUresult hook_shares_address(const DriverCall& call) {
  const auto block = interception_client().memory().block_around(call.argument<std::byte*>(1));
  if (block && Kind == kLegacyIpc) {
    static std::once_flag told;
    std::call_once(told, std::fputs,
                   "vramp: this program asks for a legacy CUDA IPC handle, which vramp's memory "
                   "cannot have.\nStart it with `vramp run --legacy-ipc`.\n",
                   stderr);
    return CUDA_ERROR_INVALID_VALUE;
  }
  CUdeviceptr start = block ? device_pointer(block->bytes.data()) : call.argument(1);
  if (!block) started_driver().cuMemGetAddressRange(&start, nullptr, call.argument(1));
  return noting(call, [&](Holdings& held) {
    if (!held.obstacles.contains(start)) held.obstacles.emplace(start, kObstacles[Kind]);
  });
}

constexpr std::array kSharingHooks{
    Hook{"cuMemAllocManaged", hook_makes<kManaged>},
    Hook{"cuIpcGetMemHandle", hook_shares_address<kLegacyIpc>},
    Hook{"cuIpcOpenMemHandle", hook_makes<kLegacyIpc>},
    Hook{"cuIpcCloseMemHandle", end_object},
    Hook{"cuIpcGetEventHandle", hook_shares<kLegacyIpc>},
    Hook{"cuIpcOpenEventHandle", hook_makes<kLegacyIpc>},
    Hook{"cuEventDestroy", end_object},
    Hook{"cuMemGetHandleForAddressRange", hook_shares_address<kLent>},
    Hook{"cuMemPoolExportToShareableHandle", hook_shares<kExported>},
    Hook{"cuMemPoolImportFromShareableHandle", hook_makes<kImported>},

    Hook{"cuImportExternalMemory", hook_makes<kImported>},
    Hook{"cuDestroyExternalMemory", end_object},
    Hook{"cuImportExternalSemaphore", hook_makes<kGraphics>},
    Hook{"cuDestroyExternalSemaphore", end_object},
    Hook{"cuGraphicsGLRegisterBuffer", hook_makes<kGraphics>},
    Hook{"cuGraphicsGLRegisterImage", hook_makes<kGraphics>},
    Hook{"cuGraphicsEGLRegisterImage", hook_makes<kGraphics>},
    Hook{"cuGraphicsUnregisterResource", end_object},
};

}  // namespace

std::span<const Hook> sharing_hooks() { return kSharingHooks; }

// The entry goes first, since another thread may get the same value as soon as it is free.
CUresult end_object(const DriverCall& call) {
  auto& held = process_local<Holdings>();
  std::unique_lock lock(held.mutex);
  auto entry = held.obstacles.extract(call.argument(0));
  lock.unlock();
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS || entry.empty()) return result;
  lock.lock();
  held.obstacles.insert(std::move(entry));
  return result;
}

void forget_obstacles_at(Word address) {
  auto& held = process_local<Holdings>();
  const std::scoped_lock lock(held.mutex);
  held.obstacles.erase(address);
}

void note_lasting_obstacle(const char* what) {
  auto& held = process_local<Holdings>();
  const std::scoped_lock lock(held.mutex);
  held.lasting_obstacle = what;
}

void note_unmanaged_memory(const char* kind) {
  auto& held = process_local<Holdings>();
  const std::scoped_lock lock(held.mutex);
  held.unmanaged.insert(kind);
}

std::optional<std::string> obstacle_to_suspension() {
  auto& held = process_local<Holdings>();
  const std::scoped_lock lock(held.mutex);
  const char* found =
      held.obstacles.empty() ? held.lasting_obstacle : held.obstacles.begin()->second;
  if (found == nullptr) found = obstacle_among_mappings();
  return found != nullptr ? std::optional<std::string>(found) : std::nullopt;
}

std::vector<std::string> unmanaged_kinds_of_memory() {
  auto& held = process_local<Holdings>();
  const std::scoped_lock lock(held.mutex);
  std::vector<std::string> kinds(held.unmanaged.begin(), held.unmanaged.end());
  if (has_mappings_for_the_driver())
    kinds.emplace_back("virtual memory that is not mapped exactly once, for one GPU");
  return kinds;
}

}  // namespace vramp::detail
