#pragma once

#include <map>
#include <vector>

#include "device/cuda/share.hpp"
#include "device/mappings.hpp"

namespace vramp::detail {

/// The addresses at which this process maps its shares. Use it only while the gate is closed.
class ShareViews {
 public:
  ShareViews();

  /// Maps the share's present memory at all of them. If it throws, none is mapped.
  void map(const Share& share) const;

  void unmap(const Share& share) const noexcept;

  /// The CPU can touch host memory without passing the gate. So while a share on the host is
  /// unmapped, its saved bytes lie at its addresses.
  void map_saved_bytes(const Share& share) const;

 private:
  struct View {
    std::span<std::byte> addresses;
    std::vector<CUmemAccessDesc> access;  // As the program has set it.
    std::optional<Mapping> of_block;      // For a block, whose access vramp sets.
  };

  [[nodiscard]] std::span<const View> views_of(const Share& share) const;
  static void map_view(const Share& share, const View& view);
  static void unmap_views(const Share& share, std::span<const View> views) noexcept;

  std::map<const Share*, std::vector<View>> by_share_;
};

}  // namespace vramp::detail
