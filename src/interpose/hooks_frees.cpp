// The program's frees of blocks that vramp gave it. Only cuMemFree of a block that is not pooled
// waits for the GPU, as with the driver. The other frees finish at a later call.

#include "base/failure.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "interpose/hook.hpp"
#include "program/frees.hpp"
#include "program/pools.hpp"
#include "snapshot/origins.hpp"

namespace vramp::detail {
namespace {

/// Takes a block out of the table, if the program may free it by that address.
bool retire(const ProgramBlock& block, Word address) {
  if (block.kind == ProgramBlock::Kind::imported || !remove_program_block(address)) return false;
  forget_obstacles_at(address);
  forget_origins(block.bytes);
  if (block.kind == ProgramBlock::Kind::pooled) note_pooled_free(block);
  return true;
}

CUresult hook_free(const DriverCall& call) {
  const auto block = program_block_around(call.argument(0));
  if (!block) return end_object(call);
  if (!retire(*block, call.argument(0))) return CUDA_ERROR_INVALID_VALUE;
  free_after_all_work(*block);
  return CUDA_SUCCESS;
}

CUresult hook_free_async(const DriverCall& call) {
  const auto block = program_block_around(call.argument(0));
  if (!block) return end_object(call);
  auto* const stream = call.stream(1);
  Context& context = context_of(block->gpu->backend());
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult examined = context.driver().cuStreamIsCapturing(stream, &status);
  if (examined != CUDA_SUCCESS) return examined;
  // Only a graph's own memory can be freed in a graph.
  if (status != CU_STREAM_CAPTURE_STATUS_NONE || !retire(*block, call.argument(0)))
    return CUDA_ERROR_INVALID_VALUE;
  if (block->kind == ProgramBlock::Kind::pooled) {
    program_heap().free_on(block->bytes.data(), stream);
    return CUDA_SUCCESS;
  }
  free_after_stream(*block, stream);
  return CUDA_SUCCESS;
}

/// The driver's pools, too, give memory back when the program waits for the GPU.
CUresult hook_synchronize(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) failure_of(collect_finished_frees);
  return result;
}

constexpr std::array kFreeHooks{
    Hook{"cuMemFree_v2", hook_free},
    Hook{"cuMemFreeAsync", hook_free_async},
    Hook{"cuCtxSynchronize", hook_synchronize},
    Hook{"cuCtxSynchronize_v2", hook_synchronize},
    Hook{"cuEventSynchronize", hook_synchronize},
    Hook{"cuStreamSynchronize", hook_synchronize},
};

}  // namespace

std::span<const Hook> free_hooks() { return kFreeHooks; }

}  // namespace vramp::detail
