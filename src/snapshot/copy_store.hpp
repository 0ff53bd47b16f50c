#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <vector>

#include "snapshot/parked_bytes.hpp"

namespace vramp::detail {

/// Where new copies go.
struct CopyPlace {
  std::filesystem::path folder{};  ///< Empty for host memory.
  bool is_for_worker = false;      ///< In host memory: whether the worker is to pin them.
  bool is_for_image = false;       ///< In a folder: whether their files are to stay there.
};

/// The room for a snapshot's copies: one space of offsets, which grows by an extent at a time. Each
/// extent is in host memory or in a folder. Callers serialize all but get() and put().
class CopyStore final : public HostBytes {
 public:
  /// Returns an offset for each size. New places are in ascending order, so that neighbours stay
  /// neighbours. If it throws, it has taken none.
  std::vector<std::uint64_t> take_places(std::span<const std::size_t> sizes,
                                         const CopyPlace& where);
  void vacate(std::uint64_t offset);

  /// Makes sure of all that has been put.
  void commit();

  [[nodiscard]] SourcePlace locate(std::uint64_t offset) const;
  [[nodiscard]] bool is_all_in(const std::filesystem::path& folder) const;

  struct Room {
    std::uint64_t in_memory = 0;
    std::uint64_t on_disk = 0;
    std::string folder;  ///< The last one that was used.
  };
  [[nodiscard]] Room room() const;

  void clear() noexcept;

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  struct Extent {
    std::unique_ptr<ParkedBytes> bytes;
    std::size_t size = 0;
    std::filesystem::path folder;
  };

  /// By their sizes and offsets.
  using Places = std::set<std::pair<std::size_t, std::uint64_t>>;

  [[nodiscard]] const std::pair<const std::uint64_t, Extent>& extent_at(
      std::uint64_t offset) const {
    return *std::prev(extents_.upper_bound(offset));
  }

  std::map<std::uint64_t, Extent> extents_;     // By their first offset.
  std::map<std::uint64_t, std::size_t> sizes_;  // Of all places, by their offsets.
  std::map<std::filesystem::path, Places> vacant_;
};

}  // namespace vramp::detail
