// The program's legacy IPC memory handles: vramp's for its blocks, and the driver's for the rest.

#include <algorithm>
#include <map>

#include "base/mutex.hpp"
#include "base/settings.hpp"
#include "device/cuda/program_events.hpp"
#include "device/cuda/shared_blocks.hpp"
#include "interpose/hook.hpp"
#include "program/frees.hpp"

namespace vramp::detail {
namespace {

/// As with the driver, opening a handle again gives the same address, and needs another close.
struct OpenHandles {
  struct Entry {
    Word start = 0;
    std::size_t count = 0;
  };

  Mutex mutex;
  std::map<std::pair<std::string, CUcontext>, Entry> by_handle GUARDED_BY(mutex);
};

CUresult hook_get_handle(const DriverCall& call) {
  CUdeviceptr start = call.argument(1);
  if (const auto block = program_block_around(start)) {
    if (block->kind != ProgramBlock::Kind::plain || call.argument(0) == 0)
      return CUDA_ERROR_INVALID_VALUE;
    call.result<CUipcMemHandle>() = handle_for(*block);
    allow_program_events();
    return CUDA_SUCCESS;
  }
  if (const CUresult result = call.proceed(); result != CUDA_SUCCESS) return result;
  started_driver().cuMemGetAddressRange(&start, nullptr, call.argument(1));
  auto attribute = CU_POINTER_ATTRIBUTE_CONTEXT;
  CUcontext owner = nullptr;
  void* place = static_cast<void*>(&owner);
  started_driver().cuPointerGetAttributes(1, &attribute, &place, start);
  forget_obstacles_at(start);  // One is enough, however often the program asks.
  note_obstacle_at(start, kLegacyHandle, owner);
  return CUDA_SUCCESS;
}

CUresult open_vramps_handle(const DriverCall& call, const CUipcMemHandle& handle) {
  Device* const gpu = gpu_of_current_context();
  if (gpu == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  if (call.argument(0) == 0 || call.argument<unsigned>(1) != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
    return CUDA_ERROR_INVALID_VALUE;
  const std::pair key(std::string(handle.reserved, sizeof handle.reserved), current_context());
  auto& handles = process_local<OpenHandles>();
  const MutexLock lock(handles.mutex);
  if (!handles.by_handle.contains(key)) {
    auto mapped = map_shared_block(handle, *gpu);
    if (const auto* refusal = std::get_if<CUresult>(&mapped)) return *refusal;
    auto& block = std::get<ProgramBlock>(mapped);
    block.context = key.second;
    add_program_block(block);
    handles.by_handle[key].start = block.start();
  }
  OpenHandles::Entry& entry = handles.by_handle[key];
  ++entry.count;
  call.result() = entry.start;
  if (!legacy_ipc_setting()) allow_program_events();
  return CUDA_SUCCESS;
}

CUresult hook_open_handle(const DriverCall& call) {
  const auto handle = call.on_stack<CUipcMemHandle>();
  if (is_vramps_handle(handle)) return open_vramps_handle(call, handle);
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) note_obstacle_at(call.result(), kLegacyHandle, current_context());
  return result;
}

CUresult hook_close_handle(const DriverCall& call) {
  const auto block = program_block_around(call.argument(0));
  if (!block) return end_object(call);
  auto& handles = process_local<OpenHandles>();
  MutexLock lock(handles.mutex);
  const auto open = std::ranges::find_if(
      handles.by_handle, [&](const auto& entry) { return entry.second.start == call.argument(0); });
  if (open == handles.by_handle.end()) return CUDA_ERROR_INVALID_VALUE;
  if (--open->second.count > 0) return CUDA_SUCCESS;
  handles.by_handle.erase(open);
  lock.unlock();
  remove_program_block(block->start());
  forget_obstacles_at(block->start());
  free_after_all_work(*block);
  return CUDA_SUCCESS;
}

constexpr std::array kIpcHooks{
    Hook{"cuIpcGetMemHandle", hook_get_handle},
    Hook{"cuIpcOpenMemHandle", hook_open_handle},
    Hook{"cuIpcOpenMemHandle_v2", hook_open_handle},
    Hook{"cuIpcCloseMemHandle", hook_close_handle},
};

}  // namespace

std::span<const Hook> ipc_hooks() { return kIpcHooks; }

void forget_handles_opened_in(CUcontext context) {
  auto& handles = process_local<OpenHandles>();
  const MutexLock lock(handles.mutex);
  std::erase_if(handles.by_handle,
                [&](const auto& entry) { return entry.first.second == context; });
}

}  // namespace vramp::detail
