#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/address_range.hpp"
#include "memory/heap.hpp"

namespace vramp::detail {

/// Reserved addresses, and the pieces of physical memory that are mapped into them. It does not
/// know what is in use. Callers serialize.
class Arena {
 public:
  /// Unmapped addresses, of which the first `needed` bytes have to be mapped.
  struct Site {
    Extent vacant;
    std::size_t needed = 0;
  };

  explicit Arena(Device& device) : device_(device) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  [[nodiscard]] std::size_t reserved() const noexcept { return reserved_; }
  [[nodiscard]] std::vector<Extent> pieces() const;

  /// Where the least memory gives `heap` a free block of `bytes`, which it lacks. That block may
  /// start in a free one before the site, at a multiple of `alignment`.
  [[nodiscard]] std::optional<Site> find_site(const Heap& heap, std::size_t bytes,
                                              std::size_t alignment) const;

  /// Reserves more addresses.
  Extent add_range(std::size_t bytes);

  /// Gives back the ranges in which nothing is mapped.
  void drop_empty_ranges() noexcept;

  /// Maps `backings` one after another from `address`, and returns all that they cover.
  /// If it throws, none is mapped.
  Extent map(Address address, std::vector<Backing> backings);

  /// The run of whole pieces inside `extent`, all of which is mapped; at most `most` bytes.
  [[nodiscard]] Extent pieces_within(Extent extent, std::size_t most = SIZE_MAX) const;

  /// Both take the pieces that start in `extent`, which no queued work may use.
  void release(Extent extent) noexcept;
  void unmap(Extent extent, std::vector<Backing>& spares);

 private:
  std::pair<AddressRange&, std::size_t> locate(Address address);

  Device& device_;
  std::map<Address, std::unique_ptr<AddressRange>> ranges_;
  std::map<Address, Backing> pieces_;
  std::size_t reserved_ = 0;
};

}  // namespace vramp::detail
