#include "program/share_views.hpp"

#include <sys/mman.h>

#include "base/system_error.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "program/virtual_memory.hpp"

namespace vramp::detail {

ShareViews::ShareViews() {
  with_virtual_memory([&](const VirtualMemory& memory) {
    for (const auto& [address, mapping] : memory.by_address) {
      if (!mapping.allocation->share) continue;
      by_share_[mapping.allocation->share.get()].push_back(
          {{reinterpret_cast<std::byte*>(address), mapping.bytes}, mapping.granted, {}});
    }
  });
  for (const Mapping& mapping : mappings_of_shares())
    by_share_[mapping.share.get()].push_back({mapping.addresses, {}, mapping});
}

std::span<const ShareViews::View> ShareViews::views_of(const Share& share) const {
  const auto found = by_share_.find(&share);
  return found != by_share_.end() ? std::span(found->second) : std::span<const View>();
}

void ShareViews::map_view(const Share& share, const View& view) {
  Context& context = context_of(share.gpu().backend());
  const CUdeviceptr start = device_pointer(view.addresses.data());
  map_by_handle(context, view.addresses, share.handle());
  try {
    if (view.of_block) {
      view.of_block->device->backend().set_access(view.addresses, Access::read_write);
    } else if (!view.access.empty()) {
      context.call("make memory accessible", &Driver::cuMemSetAccess, start, view.addresses.size(),
                   view.access.data(), view.access.size());
    }
  } catch (...) {
    unmap_views(share, {&view, 1});
    throw;
  }
}

void ShareViews::map(const Share& share) const {
  const std::span<const View> views = views_of(share);
  for (std::size_t mapped = 0; mapped < views.size(); ++mapped) {
    try {
      map_view(share, views[mapped]);
    } catch (...) {
      unmap_views(share, views.first(mapped));
      throw;
    }
  }
}

void ShareViews::unmap_views(const Share& share, std::span<const View> views) noexcept {
  for (const View& view : views) {
    if (view.of_block) {
      view.of_block->evacuate();
    } else {
      share.gpu().backend().unmap(view.addresses);
    }
  }
}

void ShareViews::unmap(const Share& share) const noexcept { unmap_views(share, views_of(share)); }

void ShareViews::map_saved_bytes(const Share& share) const {
  const ShareTable::Row row = share.table().row(share.row_index());
  if (share.home() != nullptr || !share.table().is_saved(row)) return;
  for (const View& view : views_of(share)) {
    if (is_open_to_cpu(view.access) &&
        mmap(view.addresses.data(), view.addresses.size(), PROT_READ | PROT_WRITE,
             MAP_SHARED | MAP_FIXED, share.table().fd(),
             static_cast<off_t>(row.saved_at)) == MAP_FAILED)
      throw system_error(errno, "map", "the saved bytes of host memory");
  }
}

}  // namespace vramp::detail
