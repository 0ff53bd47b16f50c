#pragma once

#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "memory/arena.hpp"
#include "memory/stream_heap.hpp"

namespace vramp::detail {

/// How a pool may take more memory.
struct Growth {
  std::size_t room = 0;         ///< The most that it may add.
  std::size_t piece = 0;        ///< The size of a full piece.
  std::size_t range_bytes = 0;  ///< How many addresses to reserve when it needs more.
};

/// The free memory of one tag, or of all that has none. Each free byte is in one of three places:
///
/// - a stream's heap, where it was freed, or which took it;
/// - a sealed batch, which left such a heap and has an event behind the stream's last use;
/// - the clean heap, when no queued work uses it.
///
/// The four ways to get a block are in order of cost. A null stream asks for clean memory.
/// Callers hold the allocator's mutex, and no heap's lock.
class Pool {
 public:
  using Fence = std::shared_ptr<BackendEvent>;

  explicit Pool(Device& device) : device_(device), arena_(device) {}

  /// From the stream's own memory, else from what is clean, or turns out to be.
  std::optional<Extent> reuse(std::size_t bytes, const StreamRef* stream);

  /// Throws OutOfMemory if the device has less room than it said.
  std::optional<Extent> grow(std::size_t bytes, const StreamRef* stream, const Growth& growth);

  /// Makes the stream wait for other streams, and takes their memory.
  std::optional<Extent> reuse_in_order(std::size_t bytes, const StreamRef& stream);

  /// grow(), after moving every clean piece to the site. Call seal_all() and wait first.
  std::optional<Extent> remap(std::size_t bytes, const StreamRef* stream, const Growth& growth);

  /// Maps that much more, a multiple of the granularity, in one run.
  void add_clean(std::size_t bytes, const Growth& growth);

  struct LiveBlock {
    std::size_t bytes = 0;
    std::uint64_t stream_id = 0;
  };

  /// Takes a block out of whichever stream's heap has it as a live one.
  std::optional<LiveBlock> take_live(Address address);

  /// `origin` is the id of the stream that allocated it. If it throws, the extent was not taken.
  void give_back(Extent extent, const StreamRef& stream, std::uint64_t origin);

  /// For an extent that no queued work uses. Pieces that it leaves empty are released, as long as
  /// the pool still has `keep` bytes.
  void give_back_clean(Extent extent, std::size_t keep);

  /// Once the fences are done, clean_finished_batches() makes all that is free now clean.
  std::vector<Fence> seal_all();
  void clean_finished_batches();

  /// Releases clean pieces, as long as the pool still has `keep` bytes.
  void trim(std::size_t keep = 0);

  const std::shared_ptr<StreamHeap>& heap_of(const StreamRef& stream);

  /// Ends the use of a lasting stream.
  void forget(std::uint64_t stream_id);

  /// For parking: drops all free memory and all pieces, and keeps the addresses.
  void evacuate() noexcept;

  /// Undoes that for these pieces, all or none. What they hold besides `live` is free.
  /// Both lists are sorted.
  void reinstate(std::span<const Extent> pieces, std::span<const Extent> live);

  [[nodiscard]] const Arena& arena() const noexcept { return arena_; }
  [[nodiscard]] std::size_t largest_free() const;

 private:
  struct Batch {
    std::uint64_t stream_id = 0;
    Fence fence;
    std::vector<Extent> extents;
  };

  class Target;

  bool seal(StreamHeap& heap);
  void seal_idle_streams(const StreamHeap* except);

  void take_back_batches(StreamHeap& heap);
  std::optional<Extent> take_clean(std::size_t bytes, Target& target);
  std::optional<Extent> extend(std::size_t bytes, const StreamRef* stream, const Growth& growth,
                               std::vector<Backing> spares);
  Extent map_at(const Arena::Site& site, std::size_t wanted, std::size_t piece,
                std::vector<Backing> spares);
  void keep_all_but(Extent free, Extent pieces);
  void mark(StreamHeap& heap, BackendStream& stream);

  Device& device_;
  Arena arena_;
  Heap clean_;
  std::map<std::uint64_t, std::shared_ptr<StreamHeap>> heaps_;
  std::deque<Batch> batches_;
};

}  // namespace vramp::detail
