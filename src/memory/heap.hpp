#pragma once

#include <array>
#include <map>
#include <optional>
#include <vector>

#include "base/huge_allocator.hpp"
#include "memory/extent.hpp"

namespace vramp::detail {

/// Free addresses, and the live blocks cut from them; it never touches the memory. Allocating and
/// freeing take constant time: free blocks are in lists by size under a two-level bitmap (TLSF),
/// and join their neighbours at once. Sizes are positive multiples of kBlockAlignment, up to
/// kLargestBlock. Callers serialize.
class Heap {
 public:
  Heap();

  /// The block stays here as a live one. 0 if nothing fits.
  Address allocate(std::size_t bytes);

  /// Returns the block's size; 0 if no live block here starts at `address`.
  std::size_t free(Address address) noexcept;

  // Addresses pass between heaps by these, in logarithmic time.

  void add_free(Extent extent);
  void add_live(Extent extent);
  std::optional<Extent> take_fit(std::size_t bytes);
  std::optional<Extent> take_live(Address address);
  std::vector<Extent> take_all_free();
  std::vector<Extent> take_all_live();

  /// `extent`, which is not here, joined with the free blocks that touch it, which then are not.
  Extent take_around(Extent extent);

  /// The sizes of the free blocks that touch `extent`, which is not here.
  [[nodiscard]] std::size_t free_before(Extent extent) const;
  [[nodiscard]] std::size_t free_after(Extent extent) const;

  [[nodiscard]] bool has_free() const noexcept { return filled_rows_ != 0; }
  [[nodiscard]] std::size_t largest_free() const noexcept;

 private:
  using Index = std::uint32_t;
  static constexpr Index kNone = 0;  // A node that may be written to, which spares branches.
  static constexpr Index kLive = UINT32_MAX;
  static constexpr Index kAbsent = kLive - 1;

  static constexpr unsigned kFirstBucketBits = 6;
  static constexpr unsigned kColumnBits = 5;
  static constexpr std::size_t kColumns = 1U << kColumnBits;
  static constexpr std::size_t kRows = 37;

  /// Nodes tile the whole address space, so that neighbours need no search. Those that stand for
  /// addresses which are not here are absent.
  struct Node {
    Address address = 0;
    std::size_t bytes = 0;
    Index below = kNone;
    Index above = kNone;
    Index previous = kAbsent;  // In its list if free; else kLive or kAbsent.
    Index next = kNone;        // In its list if free, its bucket if live, or among unused nodes.

    [[nodiscard]] bool is_free() const noexcept { return previous < kAbsent; }
  };

  static std::size_t list_for(std::size_t bytes) noexcept;
  [[nodiscard]] Index find_fit(std::size_t bytes) const noexcept;
  void enlist(Index index) noexcept;
  void delist(Index index) noexcept;

  void keep_spare_nodes();
  void add_spare_nodes();
  Index split(Index index, std::size_t first_bytes) noexcept;
  void absorb_above(Index index) noexcept;
  Index cut(Index fit, std::size_t bytes) noexcept;
  Index join_free_neighbours(Index index) noexcept;

  Index make_present(Extent extent);
  Extent make_absent(Index index);
  [[nodiscard]] const Node& absent_node_at(Address address) const;

  Index& bucket_for(Address address) noexcept;
  void hash(Index index) noexcept;
  Index unhash(Address address) noexcept;
  void keep_spare_buckets();
  void double_buckets();

  using Buckets = std::vector<Index, HugeAllocator<Index>>;

  std::vector<Node, HugeAllocator<Node>> nodes_;
  Index unused_ = kNone;
  std::map<Address, Index> absent_;

  Buckets buckets_;  // Live nodes, by a hash of the address.
  unsigned bucket_shift_ = 64 - kFirstBucketBits;
  std::size_t live_blocks_ = 0;

  std::uint64_t filled_rows_ = 0;
  std::array<std::uint32_t, kRows> filled_columns_{};
  std::array<Index, kRows * kColumns> lists_{};
};

}  // namespace vramp::detail
