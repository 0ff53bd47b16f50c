#include "memory/heap.hpp"

#include <algorithm>
#include <bit>
#include <utility>

#include "base/sizes.hpp"

namespace vramp::detail {
namespace {

// A block that is a multiple of this starts on one where it can, so that it shares no piece of
// physical memory with its neighbours, and freeing it frees pieces.
constexpr std::size_t kPieceAlignment = 2 * kMiB;

}  // namespace

Heap::Heap()
    : nodes_{Node{}, Node{.address = 0, .bytes = SIZE_MAX}},
      absent_{{0, 1}},
      buckets_(std::size_t{1} << kFirstBucketBits) {}

std::size_t Heap::list_for(std::size_t bytes) noexcept {
  const std::size_t units = bytes / kBlockAlignment;
  const auto shift = static_cast<unsigned>(std::bit_width(units | kColumns)) - kColumnBits - 1;
  return (shift * kColumns) + (units >> shift);
}

Heap::Index Heap::find_fit(std::size_t bytes) const noexcept {
  // A list holds a range of sizes. Programs repeat sizes, so the first of its own often fits.
  const std::size_t own = list_for(bytes);
  if (nodes_[lists_[own]].bytes >= bytes) return lists_[own];

  std::size_t row = own / kColumns;
  std::uint32_t columns = filled_columns_[row] & (~1U << (own % kColumns));
  if (columns == 0) {
    const std::uint64_t rows = filled_rows_ & (~std::uint64_t{1} << row);
    if (rows == 0) [[unlikely]] {
      Index index = lists_[own];
      while (index != kNone && nodes_[index].bytes < bytes) index = nodes_[index].next;
      return index;
    }
    row = static_cast<std::size_t>(std::countr_zero(rows));
    columns = filled_columns_[row];
  }
  return lists_[(row * kColumns) + static_cast<std::size_t>(std::countr_zero(columns))];
}

void Heap::enlist(Index index) noexcept {
  Node& node = nodes_[index];
  const std::size_t list = list_for(node.bytes);
  node.previous = kNone;
  node.next = std::exchange(lists_[list], index);
  nodes_[node.next].previous = index;
  filled_columns_[list / kColumns] |= 1U << (list % kColumns);
  filled_rows_ |= std::uint64_t{1} << (list / kColumns);
}

void Heap::delist(Index index) noexcept {
  const Node& node = nodes_[index];
  const Index previous = node.previous;
  const Index next = node.next;
  const std::size_t list = list_for(node.bytes);
  const std::size_t row = list / kColumns;
  nodes_[next].previous = previous;
  (previous == kNone ? lists_[list] : nodes_[previous].next) = next;
  filled_columns_[row] &=
      ~(static_cast<std::uint32_t>((previous | next) == kNone) << (list % kColumns));
  filled_rows_ &= ~(static_cast<std::uint64_t>(filled_columns_[row] == 0) << row);
}

/// No operation splits more than twice, so after this none can fail halfway.
void Heap::keep_spare_nodes() {
  if (unused_ == kNone || nodes_[unused_].next == kNone) [[unlikely]]
    add_spare_nodes();
}

[[gnu::noinline]] void Heap::add_spare_nodes() {
  for (int count = 0; count < 2; ++count) {
    nodes_.push_back({.next = unused_});
    unused_ = static_cast<Index>(nodes_.size() - 1);
  }
}

/// Returns the second part, whose state is the caller's to set.
Heap::Index Heap::split(Index index, std::size_t first_bytes) noexcept {
  const Index second = std::exchange(unused_, nodes_[unused_].next);
  Node& first = nodes_[index];
  nodes_[second] = {first.address + first_bytes, first.bytes - first_bytes, index, first.above};
  nodes_[first.above].below = second;
  first.above = second;
  first.bytes = first_bytes;
  return second;
}

void Heap::absorb_above(Index index) noexcept {
  Node& node = nodes_[index];
  const Index gone = node.above;
  node.bytes += nodes_[gone].bytes;
  node.above = nodes_[gone].above;
  nodes_[node.above].below = index;
  nodes_[gone].next = std::exchange(unused_, gone);
}

/// Returns a node of `bytes` from within the free node `fit`. The rest stays free.
Heap::Index Heap::cut(Index fit, std::size_t bytes) noexcept {
  delist(fit);
  if (bytes % kPieceAlignment == 0) [[unlikely]] {
    const std::size_t lead = round_up(nodes_[fit].address, kPieceAlignment) - nodes_[fit].address;
    if (lead > 0 && lead + bytes <= nodes_[fit].bytes) enlist(std::exchange(fit, split(fit, lead)));
  }
  if (nodes_[fit].bytes > bytes) enlist(split(fit, bytes));
  return fit;
}

/// `index` is in no list, and neither is the result. Absent nodes bound the tiling at both ends.
Heap::Index Heap::join_free_neighbours(Index index) noexcept {
  __builtin_prefetch(&nodes_[nodes_[index].below]);  // So that the two misses overlap.
  if (const Index above = nodes_[index].above; nodes_[above].is_free()) {
    delist(above);
    absorb_above(index);
  }
  if (const Index below = nodes_[index].below; nodes_[below].is_free()) {
    delist(below);
    absorb_above(below);
    return below;
  }
  return index;
}

Heap::Index& Heap::bucket_for(Address address) noexcept {
  return buckets_[(address / kBlockAlignment * 0x9e3779b97f4a7c15U) >> bucket_shift_];
}

void Heap::hash(Index index) noexcept {
  Node& node = nodes_[index];
  node.previous = kLive;
  node.next = std::exchange(bucket_for(node.address), index);
  ++live_blocks_;
}

Heap::Index Heap::unhash(Address address) noexcept {
  for (Index* link = &bucket_for(address); *link != kNone; link = &nodes_[*link].next) {
    if (nodes_[*link].address != address) continue;
    --live_blocks_;
    return std::exchange(*link, nodes_[*link].next);
  }
  return kNone;
}

void Heap::keep_spare_buckets() {
  if (4 * live_blocks_ >= buckets_.size()) [[unlikely]]
    double_buckets();
}

[[gnu::noinline]] void Heap::double_buckets() {
  const Buckets old = std::exchange(buckets_, Buckets(2 * buckets_.size()));
  --bucket_shift_;
  for (Index index : old) {
    while (index != kNone) {
      Node& node = nodes_[index];
      index = std::exchange(node.next, std::exchange(bucket_for(node.address), index));
    }
  }
}

Address Heap::allocate(std::size_t bytes) {
  const Index fit = find_fit(bytes);
  if (fit == kNone) return 0;
  keep_spare_nodes();
  keep_spare_buckets();
  const Index index = cut(fit, bytes);
  hash(index);
  return nodes_[index].address;
}

std::size_t Heap::free(Address address) noexcept {
  const Index index = unhash(address);
  if (index == kNone) return 0;
  const std::size_t bytes = nodes_[index].bytes;
  enlist(join_free_neighbours(index));
  return bytes;
}

const Heap::Node& Heap::absent_node_at(Address address) const {
  return nodes_[std::prev(absent_.upper_bound(address))->second];
}

/// Returns a node for `extent`, whose state is the caller's to set.
Heap::Index Heap::make_present(Extent extent) {
  keep_spare_nodes();
  const auto entry = std::prev(absent_.upper_bound(extent.address));
  const auto [start, around] = *entry;
  const bool ends_earlier = extent.end() - start < nodes_[around].bytes;
  if (ends_earlier) {
    Index& rest = absent_[extent.end()];
    rest = split(around, extent.end() - start);
  }
  if (extent.address > start) return split(around, extent.address - start);
  absent_.erase(entry);
  return around;
}

/// `index` is in no list or bucket.
Extent Heap::make_absent(Index index) {
  const Extent extent{nodes_[index].address, nodes_[index].bytes};
  nodes_[index].previous = kAbsent;
  if (nodes_[nodes_[index].above].previous == kAbsent) {
    absent_.erase(extent.end());
    absorb_above(index);
  }
  if (const Index below = nodes_[index].below; nodes_[below].previous == kAbsent) {
    absorb_above(below);
  } else {
    absent_.emplace(extent.address, index);
  }
  return extent;
}

void Heap::add_free(Extent extent) { enlist(join_free_neighbours(make_present(extent))); }

void Heap::add_live(Extent extent) {
  keep_spare_buckets();
  hash(make_present(extent));
}

Extent Heap::take_around(Extent extent) {
  return make_absent(join_free_neighbours(make_present(extent)));
}

std::optional<Extent> Heap::take_fit(std::size_t bytes) {
  const Index fit = find_fit(bytes);
  if (fit == kNone) return std::nullopt;
  keep_spare_nodes();
  return make_absent(cut(fit, bytes));
}

std::optional<Extent> Heap::take_live(Address address) {
  const Index index = unhash(address);
  if (index == kNone) return std::nullopt;
  return make_absent(index);
}

std::vector<Extent> Heap::take_all_free() {
  std::vector<Extent> taken;
  while (has_free()) {
    const Index index = find_fit(kBlockAlignment);
    delist(index);
    taken.push_back(make_absent(index));
  }
  return taken;
}

std::vector<Extent> Heap::take_all_live() {
  std::vector<Extent> taken;
  taken.reserve(live_blocks_);
  for (const Index& first : buckets_) {
    while (first != kNone) taken.push_back(make_absent(unhash(nodes_[first].address)));
  }
  return taken;
}

std::size_t Heap::free_before(Extent extent) const {
  const Node& around = absent_node_at(extent.address);
  const Node& below = nodes_[around.below];
  return around.address == extent.address && below.is_free() ? below.bytes : 0;
}

std::size_t Heap::free_after(Extent extent) const {
  const Node& around = absent_node_at(extent.address);
  const Node& above = nodes_[around.above];
  return around.address + around.bytes == extent.end() && above.is_free() ? above.bytes : 0;
}

std::size_t Heap::largest_free() const noexcept {
  if (!has_free()) return 0;
  const auto row = static_cast<std::size_t>(std::bit_width(filled_rows_)) - 1;
  const auto column = static_cast<std::size_t>(std::bit_width(filled_columns_[row])) - 1;
  std::size_t largest = 0;
  for (Index index = lists_[(row * kColumns) + column]; index != kNone;
       index = nodes_[index].next) {
    largest = std::max(largest, nodes_[index].bytes);
  }
  return largest;
}

}  // namespace vramp::detail
