// The program's plain allocations, which come from ProgramMemory instead of the driver.

#include <algorithm>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "device/admission.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/hook.hpp"
#include "device/discovery.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kPitch = 512;

struct ProgramBlocks {
  std::mutex mutex;
  std::vector<ProgramMemory::Block> freed;        // Waiting for a capture to end.
  std::set<std::pair<CUdevice, CUdevice>> peers;  // An owner, and a GPU that may reach it.
};

std::optional<ProgramMemory::Block> program_block_around(Word address) {
  return interception_client().memory().block_around(reinterpret_cast<std::byte*>(address));
}

void give_access(const ProgramMemory::Block& block, CUdevice peer) {
  CUmemAccessDesc wanted{};
  wanted.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  wanted.location.id = peer;
  wanted.flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  context_of(block.device->backend())
      .call("give a peer access", &Driver::cuMemSetAccess, device_pointer(block.region.data()),
            block.region.size(), &wanted, 1U);
}

/// As the driver's own free, it waits for the device. That would ruin a capture.
void finish_frees() {
  auto& blocks = process_local<ProgramBlocks>();
  if (const std::scoped_lock lock(blocks.mutex); blocks.freed.empty()) return;
  outside_captures([&] {
    std::unique_lock lock(blocks.mutex);
    const auto freed = std::exchange(blocks.freed, {});
    lock.unlock();
    for (const ProgramMemory::Block& block : freed) {
      block.device->backend().drain();
      interception_client().memory().free(block.bytes.data());
    }
  });
}

/// As the driver does, it gives back what its pools hold free before it gives up.
bool await_room_for(std::size_t bytes) {
  CUdevice device = 0;
  if (admission() == nullptr || bytes == 0 || bytes > SIZE_MAX / 2 ||
      started_driver().cuCtxGetDevice(&device) != CUDA_SUCCESS)
    return true;
  Device& gpu = *survey_gpus().gpus.at(static_cast<std::size_t>(device));
  if (bytes <= kMiB && !legacy_ipc_setting() &&
      interception_client().memory().has_small_room(gpu, bytes))
    return true;
  if (bytes >= 64 * kMiB) trim_program_pools();
  return admission()->await_room(gpu, round_up(bytes, 2 * kMiB));
}

/// False leaves it to the driver, which has the right answer to whatever is wrong.
bool allocate_in_region(CUdeviceptr* address, std::size_t bytes) {
  if (address == nullptr || bytes == 0) return false;
  try {
    Device* gpu = legacy_ipc_setting() ? nullptr : gpu_of_current_primary_context();
    if (gpu == nullptr) return false;
    finish_frees();
    const ProgramMemory::Block block = interception_client().memory().allocate(*gpu, bytes);
    auto& blocks = process_local<ProgramBlocks>();
    const std::scoped_lock lock(blocks.mutex);
    try {
      for (const auto& [owner, peer] : blocks.peers) {
        if (owner == gpu->ordinal()) give_access(block, peer);
      }
    } catch (...) {
      blocks.freed.push_back(block);
      throw;
    }
    *address = device_pointer(block.bytes.data());
    return true;
  } catch (const std::exception& error) {
    log(error.what());
    return false;
  }
}

CUresult allocate_by_driver(const DriverCall& call, std::size_t bytes) {
  CUdevice device = 0;
  const bool is_counted = bytes > 0 && started_driver().cuCtxGetDevice(&device) == CUDA_SUCCESS;
  const CUresult result =
      is_counted ? with_admission(device, bytes, [&] { return call.proceed(); }) : call.proceed();
  if (result == CUDA_SUCCESS) note_unmanaged_memory("the driver's plain allocations");
  return result;
}

CUresult hook_allocate(const DriverCall& call) {
  if (!await_room_for(call.argument(1))) return CUDA_ERROR_OUT_OF_MEMORY;
  return allocate_in_region(call.argument<CUdeviceptr*>(0), call.argument(1))
             ? CUDA_SUCCESS
             : allocate_by_driver(call, call.argument(1));
}

CUresult hook_allocate_rows(const DriverCall& call) {
  auto* const pitch = call.argument<std::size_t*>(1);
  const std::size_t width = round_up(call.argument(2), kPitch);
  const auto element = call.argument<unsigned>(4);
  std::size_t bytes = 0;
  if (pitch == nullptr || (element != 4 && element != 8 && element != 16) ||
      __builtin_mul_overflow(width, call.argument(3), &bytes))
    return call.proceed();
  if (!await_room_for(bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (!allocate_in_region(call.argument<CUdeviceptr*>(0), bytes))
    return allocate_by_driver(call, bytes);
  *pitch = width;
  return CUDA_SUCCESS;
}

CUresult hook_create_array(const DriverCall& call) {
  note_unmanaged_memory("CUDA arrays");
  return call.proceed();
}

/// Also for cuMemFreeAsync, which takes such memory too.
CUresult hook_free(const DriverCall& call) {
  if (free_pooled(call.argument(0), std::nullopt)) return CUDA_SUCCESS;
  const auto block = program_block_around(call.argument(0));
  if (!block) return end_object(call);
  auto& blocks = process_local<ProgramBlocks>();
  std::unique_lock lock(blocks.mutex);
  const auto is_this = [&](const auto& other) { return other.bytes.data() == block->bytes.data(); };
  if (device_pointer(block->bytes.data()) != call.argument(0) ||
      std::any_of(blocks.freed.begin(), blocks.freed.end(), is_this))
    return CUDA_ERROR_INVALID_VALUE;
  blocks.freed.push_back(*block);
  lock.unlock();
  forget_obstacles_at(call.argument(0));
  finish_frees();
  return CUDA_SUCCESS;
}

CUresult hook_free_async(const DriverCall& call) {
  return free_pooled(call.argument(0), call.argument<void*>(1)) ? CUDA_SUCCESS : hook_free(call);
}

CUresult hook_address_range(const DriverCall& call) {
  const auto block = program_block_around(call.argument(2));
  if (!block) return call.proceed();
  if (auto* start = call.argument<CUdeviceptr*>(0)) *start = device_pointer(block->bytes.data());
  if (auto* bytes = call.argument<std::size_t*>(1)) *bytes = block->bytes.size();
  return CUDA_SUCCESS;
}

/// The driver describes the region, and gives it no context.
void correct_attributes(Word address, std::span<const CUpointer_attribute> attributes,
                        void* const* values) {
  std::optional<ProgramMemory::Block> block;
  for (const CUpointer_attribute attribute : attributes) {
    void* const value = *values++;
    if (attribute != CU_POINTER_ATTRIBUTE_CONTEXT && attribute != CU_POINTER_ATTRIBUTE_RANGE_SIZE &&
        attribute != CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
      continue;
    if (!block) block = program_block_around(address);
    if (!block) return;
    if (attribute == CU_POINTER_ATTRIBUTE_CONTEXT) {
      *static_cast<CUcontext*>(value) = context_of(block->device->backend()).if_active();
    } else if (attribute == CU_POINTER_ATTRIBUTE_RANGE_SIZE) {
      *static_cast<std::size_t*>(value) = block->bytes.size();
    } else {
      *static_cast<CUdeviceptr*>(value) = device_pointer(block->bytes.data());
    }
  }
}

CUresult hook_attribute(const DriverCall& call) {
  const CUresult result = call.proceed();
  void* const value = call.argument<void*>(0);
  if (result == CUDA_SUCCESS)
    correct_attributes(call.argument(2), std::array{call.argument<CUpointer_attribute>(1)}, &value);
  return result;
}

CUresult hook_attributes(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) {
    correct_attributes(call.argument(3),
                       {call.argument<const CUpointer_attribute*>(1), call.argument<unsigned>(0)},
                       call.argument<void**>(2));
  }
  return result;
}

constexpr std::array kMemoryHooks{
    Hook{"cuMemAlloc", hook_allocate, true},
    Hook{"cuMemAllocPitch", hook_allocate_rows, true},

    Hook{"cuArrayCreate", hook_create_array},
    Hook{"cuArray3DCreate", hook_create_array},
    Hook{"cuMipmappedArrayCreate", hook_create_array},
    Hook{"cuMemFree", hook_free, true},
    Hook{"cuMemFreeAsync", hook_free_async},
    Hook{"cuMemGetAddressRange", hook_address_range, true},
    Hook{"cuPointerGetAttribute", hook_attribute},
    Hook{"cuPointerGetAttributes", hook_attributes},
};

}  // namespace

std::span<const Hook> memory_hooks() { return kMemoryHooks; }

CUresult with_admission(CUdevice device, std::size_t bytes,
                        const std::function<CUresult()>& allocate) {
  const std::vector<Device*>& gpus = survey_gpus().gpus;
  if (admission() == nullptr || static_cast<std::size_t>(device) >= gpus.size()) return allocate();
  Device& gpu = *gpus[static_cast<std::size_t>(device)];
  if (!admission()->await_room(gpu, bytes) || failure_of([&] { admission()->take(gpu, bytes); }))
    return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = allocate();
  admission()->settle();
  return result;
}

void free_program_memory_on(CUdevice device) {
  finish_frees();
  for (Device* gpu : survey_gpus().gpus) {
    if (gpu->ordinal() != device) continue;
    for (const ProgramMemory::Block& block : interception_client().memory().blocks_on(*gpu)) {
      gpu->backend().drain();
      interception_client().memory().free(block.bytes.data());
    }
  }
}

// A region is reachable only from the GPUs that it names, whatever the contexts allow.
void let_peer_reach(CUdevice owner, CUdevice peer) {
  auto& blocks = process_local<ProgramBlocks>();
  const std::scoped_lock lock(blocks.mutex);
  blocks.peers.emplace(owner, peer);
  const Device& gpu = *survey_gpus().gpus.at(static_cast<std::size_t>(owner));
  for (const ProgramMemory::Block& block : interception_client().memory().blocks_on(gpu))
    give_access(block, peer);
}

}  // namespace vramp::detail
