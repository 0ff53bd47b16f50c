#include "ipc/slot_copier.hpp"

#include <cstring>

#include "base/text.hpp"
#include "io/buffers.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {

void SlotCopier::copy_in(void* slot, const void* source, std::size_t bytes) {
  if (bytes > 0) copy(in_ring(slot), outside(source, bytes), bytes);
}

void SlotCopier::copy_out(void* target, const void* slot, std::size_t bytes) {
  if (bytes > 0) copy(outside(target, bytes), in_ring(slot), bytes);
}

SlotCopier::End SlotCopier::in_ring(const void* slot) const {
  return {static_cast<std::byte*>(const_cast<void*>(slot)),
          ring_.device.kind() == DeviceKind::cuda ? &ring_.device : nullptr};
}

SlotCopier::End SlotCopier::outside(const void* address, std::size_t bytes) const {
  const BufferExtent extent = BufferExtent::of_allocation(address);
  if (extent.gpu != nullptr) ring_.object.payload()->prepare_for(*extent.gpu);
  return {extent.slice(0, bytes).data(), extent.gpu};
}

void SlotCopier::copy(End target, End source, std::size_t bytes) {
  if (target.gpu == nullptr && source.gpu == nullptr) {
    std::memcpy(target.address, source.address, bytes);
    return;
  }
  Device& outer = target.gpu != nullptr ? *target.gpu : *source.gpu;
  Device& gpu = ring_.device.kind() == DeviceKind::cuda ? ring_.device : outer;
  peer_.note_use_of(gpu);
  const bool uploads = source.gpu == nullptr;
  const bool crosses_link = uploads || target.gpu == nullptr;
  // The driver is slow with much memory that is not pinned.
  if (crosses_link && &gpu == &ring_.device && bytes >= 4 * kMiB) {
    PlainBytes host({uploads ? source.address : target.address, bytes});
    const CopyRange range{{uploads ? target.address : source.address, bytes}};
    Pipeline::of(gpu).copy(uploads ? Direction::upload : Direction::download, host, {&range, 1});
    return;
  }
  const CopyKind across = uploads ? CopyKind::upload : CopyKind::download;
  const MutexLock lock(mutex_);
  auto& stream = streams_[&gpu];
  if (!stream) stream = gpu.backend().create_stream();
  stream->copy(crosses_link ? across : CopyKind::on_device, target.address, source.address, bytes);
  stream->synchronize();
}

}  // namespace vramp::detail
