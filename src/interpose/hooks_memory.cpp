// The program's plain allocations, which come from ProgramHeap instead of the driver.

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "device/account.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "interpose/hook.hpp"
#include "program/captures.hpp"
#include "program/frees.hpp"
#include "program/program_heap.hpp"

namespace vramp::detail {
namespace {

constexpr std::size_t kPitch = 512;

bool await_room_for(Device& gpu, std::size_t bytes) {
  if (account() == nullptr || bytes > SIZE_MAX / 2) return true;
  if (bytes <= kMiB && !legacy_ipc_setting() && program_heap().has_small_room(gpu, bytes))
    return true;
  if (bytes >= 64 * kMiB) {
    // Its own free memory goes before a neighbour is suspended. It waits for that only if it must.
    outside_captures([] { program_heap().trim_finished(0); });
    if (bytes > gpu.memory().free) release_freed_memory();
  }
  return account()->await_room(gpu, round_up(bytes, 2 * kMiB));
}

/// False leaves it to the driver, which has the right answer to whatever is wrong.
bool allocate_in_region(CUdeviceptr& address, std::size_t bytes) {
  try {
    Device* gpu = legacy_ipc_setting() ? nullptr : gpu_of_current_primary_context();
    if (gpu == nullptr) return false;
    const auto [block, region] = program_heap().allocate(*gpu, bytes);
    add_program_block(
        {ProgramBlock::Kind::plain, gpu, block, region, context_of(gpu->backend()).if_active()});
    address = device_pointer(block.data());
    return true;
  } catch (const std::exception& error) {
    log(error.what());
    return false;
  }
}

CUresult try_to_allocate(const DriverCall& call, Device& gpu, std::size_t bytes) {
  if (!await_room_for(gpu, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  if (allocate_in_region(call.result<CUdeviceptr>(), bytes)) return CUDA_SUCCESS;
  return with_admission(gpu.ordinal(), bytes, [&](CapCharge charge) {
    const CUresult result = call.proceed();
    if (result != CUDA_SUCCESS) return result;
    note_unmanaged_memory("the driver's plain allocations");
    note_charge_at(call.result(), std::move(charge), current_context());
    return result;
  });
}

/// As the driver does, it gives back what has been freed before it gives up.
CUresult allocate_plain(const DriverCall& call, std::size_t bytes) {
  Device* const gpu = call.argument(0) != 0 && bytes > 0 ? gpu_of_current_context() : nullptr;
  if (gpu == nullptr) return call.proceed();
  collect_finished_frees();
  const CUresult result = try_to_allocate(call, *gpu, bytes);
  if (result != CUDA_ERROR_OUT_OF_MEMORY || !release_freed_memory()) return result;
  return try_to_allocate(call, *gpu, bytes);
}

CUresult hook_allocate(const DriverCall& call) { return allocate_plain(call, call.argument(1)); }

CUresult hook_allocate_rows(const DriverCall& call) {
  auto* const pitch = call.argument<std::size_t*>(1);
  const std::size_t width = round_up(call.argument(2), kPitch);
  const auto element = call.argument<unsigned>(4);
  std::size_t bytes = 0;
  if (pitch == nullptr || (element != 4 && element != 8 && element != 16) ||
      __builtin_mul_overflow(width, call.argument(3), &bytes))
    return call.proceed();
  *pitch = width;  // First, since the driver chooses its own if it makes the allocation.
  return allocate_plain(call, bytes);
}

CUresult hook_create_array(const DriverCall& call) {
  note_unmanaged_memory("CUDA arrays");
  return call.proceed();
}

constexpr std::array kMemoryHooks{
    Hook{"cuMemAlloc_v2", hook_allocate},
    Hook{"cuMemAllocPitch_v2", hook_allocate_rows},
    Hook{"cuArrayCreate_v2", hook_create_array},
    Hook{"cuArray3DCreate_v2", hook_create_array},
    Hook{"cuMipmappedArrayCreate", hook_create_array},
};

}  // namespace

std::span<const Hook> memory_hooks() { return kMemoryHooks; }

CUresult with_admission(CUdevice device, std::size_t bytes,
                        const std::function<CUresult(CapCharge)>& allocate) {
  const std::vector<Device*>& gpus = survey_gpus().gpus;
  if (account() == nullptr || static_cast<std::size_t>(device) >= gpus.size())
    return allocate(nullptr);
  Device& gpu = *gpus[static_cast<std::size_t>(device)];
  CapCharge charge;
  const auto take_room = [&] {
    charge = memory_cap().charge(gpu, bytes);
    account()->take(gpu, bytes);
  };
  if (!account()->await_room(gpu, bytes) || failure_of(take_room)) return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = allocate(std::move(charge));
  account()->finish_allocation();
  return result;
}

}  // namespace vramp::detail
