// What the program asks about an address in a block that vramp gave it. The driver would describe
// the virtual memory around the block.

#include "device/cuda/cuda_backend.hpp"
#include "interpose/hook.hpp"

namespace vramp::detail {
namespace {

template <class T>
void store(void* place, T value) {
  *static_cast<T*>(place) = value;
}

/// For an answer that is 0 or 1. Callers pass anything from a bool to 64 bits, and the driver has
/// already filled what it needs of that, so only the lowest byte has to change.
void store_flag(void* place, bool value) { store(place, value); }

/// Replaces what the driver has put in `value`, where its own block would have had another answer.
void correct_attribute(const ProgramBlock& block, CUpointer_attribute attribute, void* value) {
  const bool is_plain = block.kind == ProgramBlock::Kind::plain;
  const bool has_region = !block.region.empty();
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT:
      store(value, block.context);
      break;
    case CU_POINTER_ATTRIBUTE_MEMPOOL_HANDLE:
      store(value, block.pool);
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR:
      store(value, block.start());
      break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE:
      store(value, block.bytes.size());
      break;
    case CU_POINTER_ATTRIBUTE_MAPPING_BASE_ADDR:
      if (has_region) store(value, device_pointer(block.region.data()));
      break;
    case CU_POINTER_ATTRIBUTE_MAPPING_SIZE:
      if (has_region) store(value, block.region.size());
      break;
    case CU_POINTER_ATTRIBUTE_BUFFER_ID:
    case CU_POINTER_ATTRIBUTE_MEMORY_BLOCK_ID:
      store(value, block.id);
      break;
    case CU_POINTER_ATTRIBUTE_SYNC_MEMOPS:
      store_flag(value, block.syncs_memops);
      break;
    case CU_POINTER_ATTRIBUTE_ALLOWED_HANDLE_TYPES:
      store_flag(value, false);
      break;
    case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE:
    case CU_POINTER_ATTRIBUTE_IS_HW_DECOMPRESS_CAPABLE:
      store_flag(value, is_plain);
      break;
    case CU_POINTER_ATTRIBUTE_IS_GPU_DIRECT_RDMA_CAPABLE:
      if (!is_plain) store_flag(value, false);
      break;
    case CU_POINTER_ATTRIBUTE_ACCESS_FLAGS:
      if (current_context() == nullptr)
        store<std::uint8_t>(value, CU_POINTER_ATTRIBUTE_ACCESS_FLAG_READWRITE);
      break;
    default:
      break;
  }
}

CUresult hook_attribute(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  if (const auto block = program_block_around(call.argument(2)))
    correct_attribute(*block, call.argument<CUpointer_attribute>(1), call.argument<void*>(0));
  return result;
}

CUresult hook_attributes(const DriverCall& call) {
  const CUresult result = call.proceed();
  const auto block = result == CUDA_SUCCESS ? program_block_around(call.argument(3)) : std::nullopt;
  for (unsigned i = 0; block && i < call.argument<unsigned>(0); ++i) {
    correct_attribute(*block, call.argument<const CUpointer_attribute*>(1)[i],
                      call.argument<void* const*>(2)[i]);
  }
  return result;
}

/// Virtual memory cannot have that attribute, but a context can have it for all its memory.
CUresult hook_set_attribute(const DriverCall& call) {
  const auto block = program_block_around(call.argument(2));
  if (!block) return call.proceed();
  const auto* const value = call.argument<const unsigned*>(0);
  if (value == nullptr || call.argument<CUpointer_attribute>(1) != CU_POINTER_ATTRIBUTE_SYNC_MEMOPS)
    return CUDA_ERROR_INVALID_VALUE;
  if (*value != 0) {
    Context& context = context_of(block->gpu->backend());
    if (context.driver().set_context_flags == nullptr) return CUDA_ERROR_NOT_SUPPORTED;
    unsigned flags = 0;
    CUresult result = context.attempt(&Driver::cuCtxGetFlags, &flags);
    if (result == CUDA_SUCCESS && (flags & CU_CTX_SYNC_MEMOPS) == 0)
      result = context.attempt(&Driver::set_context_flags, flags | CU_CTX_SYNC_MEMOPS);
    if (result != CUDA_SUCCESS) return result;
  }
  set_syncs_memops(block->start(), *value != 0);
  return CUDA_SUCCESS;
}

CUresult hook_address_range(const DriverCall& call) {
  const auto block = program_block_around(call.argument(2));
  if (!block || current_context() == nullptr) return call.proceed();
  if (auto* start = call.argument<CUdeviceptr*>(0)) *start = block->start();
  if (auto* bytes = call.argument<std::size_t*>(1)) *bytes = block->bytes.size();
  return CUDA_SUCCESS;
}

constexpr std::array kPointerHooks{
    Hook{"cuMemGetAddressRange_v2", hook_address_range},
    Hook{"cuPointerGetAttribute", hook_attribute},
    Hook{"cuPointerGetAttributes", hook_attributes},
    Hook{"cuPointerSetAttribute", hook_set_attribute},
};

}  // namespace

std::span<const Hook> pointer_hooks() { return kPointerHooks; }

}  // namespace vramp::detail
