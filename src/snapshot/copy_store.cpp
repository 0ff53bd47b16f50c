#include "snapshot/copy_store.hpp"

#include <algorithm>
#include <utility>

#include "base/sizes.hpp"

namespace vramp::detail {
namespace {

std::unique_ptr<ParkedBytes> make_room(const CopyPlace& where, std::size_t bytes) {
  if (!where.folder.empty())
    return ParkedBytes::in_folder(
        where.folder, bytes,
        where.is_for_image ? ParkedBytes::Name::kept : ParkedBytes::Name::none);
  return where.is_for_worker ? ParkedBytes::in_shareable_memory(bytes)
                             : ParkedBytes::in_memory(bytes);
}

}  // namespace

std::vector<std::uint64_t> CopyStore::take_places(std::span<const std::size_t> sizes,
                                                  const CopyPlace& where) {
  const std::filesystem::path& folder = where.folder;
  // An extent cuts its checksums where the pipeline cuts its parts, so it starts at such a cut.
  const std::uint64_t start =
      extents_.empty()
          ? 0
          : round_up(extents_.rbegin()->first + extents_.rbegin()->second.size, kPartBytes);
  std::uint64_t end = start;
  Places vacant = vacant_[folder];
  std::vector<std::uint64_t> offsets;
  for (const std::size_t bytes : sizes) {
    const auto place = vacant.lower_bound({bytes, 0});
    offsets.push_back(place != vacant.end() && place->first <= bytes + (bytes / 2)
                          ? vacant.extract(place).value().second
                          : std::exchange(end, end + bytes));
  }
  if (const std::size_t size = end - start; size > 0) {
    extents_.emplace(start, Extent{make_room(where, size), size, folder});
  }
  vacant_[folder] = std::move(vacant);
  for (std::size_t i = 0; i < sizes.size(); ++i) sizes_.try_emplace(offsets[i], sizes[i]);
  return offsets;
}

void CopyStore::vacate(std::uint64_t offset) {
  vacant_[extent_at(offset).second.folder].emplace(sizes_.at(offset), offset);
}

void CopyStore::commit() {
  for (const auto& [start, extent] : extents_) extent.bytes->commit();
}

SourcePlace CopyStore::locate(std::uint64_t offset) const {
  const auto& [start, extent] = extent_at(offset);
  return {extent.bytes->as_source(), offset - start};
}

bool CopyStore::is_all_in(const std::filesystem::path& folder) const {
  return std::ranges::all_of(extents_,
                             [&](const auto& entry) { return entry.second.folder == folder; });
}

CopyStore::Room CopyStore::room() const {
  Room room;
  for (const auto& [start, extent] : extents_) {
    (extent.folder.empty() ? room.in_memory : room.on_disk) += extent.size;
    if (!extent.folder.empty()) room.folder = extent.folder;
  }
  return room;
}

void CopyStore::clear() noexcept {
  extents_.clear();
  sizes_.clear();
  vacant_.clear();
}

void CopyStore::get(std::uint64_t offset, std::span<std::byte> target) {
  const auto& [start, extent] = extent_at(offset);
  extent.bytes->get(offset - start, target);
}

void CopyStore::put(std::uint64_t offset, std::span<const std::byte> source) {
  const auto& [start, extent] = extent_at(offset);
  extent.bytes->put(offset - start, source);
}

}  // namespace vramp::detail
