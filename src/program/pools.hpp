#pragma once

#include <algorithm>
#include <map>

#include "base/mutex.hpp"
#include "device/cuda/program_blocks.hpp"
#include "program/program_heap.hpp"

// The program's stream-ordered pools that vramp stands in for.

namespace vramp::detail {

struct PoolUse {
  std::size_t release_threshold = 0;
  std::size_t used = 0;
  std::size_t most_used = 0;
  std::size_t most_reserved = 0;
  std::map<CUmemPool_attribute, std::uint64_t> by_driver;  // As last read.
};

struct ServedPools {
  CUmemoryPool default_pool = nullptr;
  CUmemoryPool current = nullptr;
  std::map<CUmemoryPool, PoolUse> pools;

  /// What the pools may hold together, if each may hold `limit(handle, use)` or what it uses.
  template <class Limit>
  [[nodiscard]] std::size_t bytes_to_keep(Limit limit) const {
    std::size_t sum = 0;
    for (const auto& [handle, use] : pools)
      sum += std::min(std::max(use.used, limit(handle, use)), SIZE_MAX - sum);
    return sum;
  }

  std::size_t unused() {
    const std::size_t reserved = reserved_by(current);
    return reserved - std::min(reserved, pools.contains(current) ? pools[current].used : 0);
  }

  /// The free memory is common to all, and is shown as the current pool's.
  std::size_t reserved_by(CUmemoryPool pool) {
    std::size_t others = 0;
    for (const auto& [handle, use] : pools) others += handle != pool ? use.used : 0;
    const std::size_t all = program_heap().pooled_bytes();
    return pool == current ? all - std::min(all, others) : pools[pool].used;
  }
};

struct PoolsNeedTrimming {
  std::atomic<bool> flag{false};
};

/// Set since a free, or a change of a threshold. It is read without the pools' mutex.
inline std::atomic<bool>& pools_may_hold_too_much() {
  return process_local<PoolsNeedTrimming>().flag;
}

template <class Use>
auto with_pools(Use use) {
  return process_local<Guarded<ServedPools>>().with(use);
}

/// Takes a block that has left the table out of its pool's figures.
void note_pooled_free(const ProgramBlock& block);

/// Gives back what the pools hold free above their release thresholds, without waiting.
void apply_release_thresholds();

}  // namespace vramp::detail
