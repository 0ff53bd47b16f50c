#pragma once

#include <sys/mman.h>

#include <new>

#include "base/sizes.hpp"

namespace vramp::detail {

/// For tables that are read at random. Large ones get huge pages, which spares a TLB miss on top of
/// each cache miss.
template <class T>
struct HugeAllocator {
  using value_type = T;
  static constexpr std::size_t kPage = 2 * kMiB;

  HugeAllocator() = default;
  template <class Other>
  HugeAllocator(const HugeAllocator<Other>& /*other*/) noexcept {}

  static std::align_val_t alignment(std::size_t count) {
    return std::align_val_t{count * sizeof(T) >= kPage ? kPage : 64};
  }

  T* allocate(std::size_t count) {
    void* memory = operator new(count * sizeof(T), alignment(count));
    if (count * sizeof(T) >= kPage)
      madvise(memory, round_down(count * sizeof(T), kPage), MADV_HUGEPAGE);
    return static_cast<T*>(memory);
  }

  void deallocate(T* memory, std::size_t count) noexcept {
    operator delete(memory, alignment(count));
  }

  friend bool operator==(const HugeAllocator&, const HugeAllocator&) = default;
};

}  // namespace vramp::detail
