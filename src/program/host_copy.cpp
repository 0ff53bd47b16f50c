#include "program/host_copy.hpp"

#include "base/log.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/locate.hpp"
#include "program/contexts.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {
namespace {

// Below these sizes the driver's own copy is faster, as bench/copies.py shows.
constexpr std::size_t kSmallestUpload = 16 * kMiB;
constexpr std::size_t kSmallestDownload = 8 * kMiB;

bool is_in_one_allocation(std::span<std::byte> range, const Device& gpu) {
  const auto [owner, allocation] = locate(range.data());
  return owner == &gpu && range.size() <= allocation.size() - static_cast<std::size_t>(
                                                                  range.data() - allocation.data());
}

bool is_pageable(const std::byte* address) {
  return kind_of_memory(address) == MemoryKind::pageable;
}

}  // namespace

MemoryKind kind_of_memory(const std::byte* address) {
  unsigned type = 0;
  CUpointer_attribute wanted = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
  void* place = &type;
  if (started_driver().cuPointerGetAttributes(1, &wanted, &place, device_pointer(address)) !=
      CUDA_SUCCESS)
    return MemoryKind::other;
  if (type == 0) return MemoryKind::pageable;
  return type == CU_MEMORYTYPE_HOST ? MemoryKind::pinned : MemoryKind::other;
}

std::optional<HostCopy> HostCopy::of(CUdeviceptr target, CUdeviceptr source, std::size_t bytes) {
  if (bytes < kSmallestDownload || target == 0 || source == 0 || gate_has_captures())
    return std::nullopt;
  Device* const gpu = gpu_of_current_primary_context();
  if (gpu == nullptr) return std::nullopt;
  const std::span to(reinterpret_cast<std::byte*>(target), bytes);
  const std::span from(reinterpret_cast<std::byte*>(source), bytes);
  const HostCopy copy = is_pageable(from.data()) ? HostCopy(*gpu, Direction::upload, from, to)
                                                 : HostCopy(*gpu, Direction::download, to, from);
  if (copy.direction_ == Direction::upload && bytes < kSmallestUpload) return std::nullopt;
  if (!is_in_one_allocation(copy.on_gpu_, *gpu) || !is_pageable(&copy.on_host_.front()) ||
      !is_pageable(&copy.on_host_.back()))
    return std::nullopt;
  return copy;
}

bool HostCopy::run_after(CUstream stream) const {
  try {
    context_of(gpu_->backend()).call("wait for a stream", &Driver::cuStreamSynchronize, stream);
    PlainBytes host(on_host_);
    Pipeline::of(*gpu_).copy(direction_, host, std::array{CopyRange{on_gpu_}});
    return true;
  } catch (const std::exception& error) {
    log(text("a copy is left to the driver: {}", error.what()));
    return false;
  }
}

}  // namespace vramp::detail
