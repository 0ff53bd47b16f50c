#pragma once

#include <cstdint>
#include <vector>

#include "memory/stream_heap.hpp"

namespace vramp::detail {

/// The live bytes, their peak and their limit. One shared counter would keep threads from scaling,
/// so a stream's heap holds credit: what it has freed, and what it was granted. Credit counts as
/// live until it is recalled, and so spending it can pass neither the peak nor the limit.
/// Callers hold the allocator's mutex, and no heap's lock.
class Accounts {
 public:
  void set_limit(std::size_t bytes);

  void open(StreamHeap& heap) { heaps_.push_back(&heap); }

  /// The caller does hold its lock.
  void close(StreamHeap& heap) noexcept;
  [[nodiscard]] const std::vector<StreamHeap*>& heaps() const noexcept { return heaps_; }

  /// Comes before each charge().
  [[nodiscard]] bool admits(std::size_t bytes) noexcept;
  void charge(std::size_t bytes) noexcept;
  void refund(std::size_t bytes) noexcept { charged_ -= bytes; }

  /// Gives `heap`, whose lock the caller does hold, a share of the room below the peak.
  void grant(StreamHeap& heap) noexcept;

  [[nodiscard]] std::size_t live() noexcept;
  [[nodiscard]] std::size_t peak() const noexcept { return peak_; }

 private:
  void recall_for_peak() noexcept;

  std::size_t charged_ = 0;  // The live bytes and all credit.
  std::size_t peak_ = 0;
  std::size_t limit_ = SIZE_MAX;
  std::vector<StreamHeap*> heaps_;
};

}  // namespace vramp::detail
