#include "memory/accounts.hpp"

#include <algorithm>
#include <mutex>
#include <utility>

namespace vramp::detail {

void Accounts::set_limit(std::size_t bytes) {
  limit_ = bytes;
  std::ignore = live();
}

void Accounts::close(StreamHeap& heap) noexcept {
  charged_ -= std::exchange(heap.credit, 0);
  std::erase(heaps_, &heap);
}

bool Accounts::admits(std::size_t bytes) noexcept {
  if (charged_ + bytes > limit_) return live() + bytes <= limit_;
  if (charged_ + bytes > peak_) recall_for_peak();
  return true;
}

void Accounts::charge(std::size_t bytes) noexcept {
  charged_ += bytes;
  peak_ = std::max(peak_, charged_);
}

void Accounts::grant(StreamHeap& heap) noexcept {
  const std::size_t ceiling = std::min(peak_, limit_);
  const std::size_t share = (ceiling - std::min(ceiling, charged_)) / heaps_.size();
  heap.credit += share;
  heap.credited_thread = std::this_thread::get_id();
  charged_ += share;
}

std::size_t Accounts::live() noexcept {
  // All are locked together, so that the sum was true at some moment.
  for (StreamHeap* heap : heaps_) heap->lock.lock();
  for (StreamHeap* heap : heaps_) {
    charged_ -= std::exchange(heap->credit, 0);
    heap->lock.unlock();
  }
  return charged_;
}

/// Busy threads would take credit from each other without end, only to keep the peak exact. So
/// another thread's is recalled no more than once in a while.
void Accounts::recall_for_peak() noexcept {
  constexpr std::chrono::milliseconds kPause(2);
  for (StreamHeap* heap : heaps_) {
    const bool anothers = heap->credited_thread != std::this_thread::get_id();
    const auto now = anothers ? std::chrono::steady_clock::now() : heap->recalled_at;
    if (anothers && now - heap->recalled_at < kPause) continue;
    const std::scoped_lock lock(heap->lock);
    if (heap->credit > 0) heap->recalled_at = now;
    charged_ -= std::exchange(heap->credit, 0);
  }
}

}  // namespace vramp::detail
