#pragma once

#include <cstddef>
#include <cstdint>

#include "vramp/stream.hpp"

// The kernel with which `vramp bench ipc` passes a message on.

namespace vramp::detail {

inline constexpr std::size_t kRelayWords = 512;

constexpr std::uint64_t relayed(std::uint64_t word) { return (word * 6364136223846793005U) + 1; }

/// Queues `target[i] = relayed(source[i])`, `times` over, for kRelayWords words that are spread
/// evenly over `bytes`. The first call on a GPU loads the kernel.
void relay(const Stream& stream, void* target, const void* source, std::size_t bytes,
           unsigned times = 1);

}  // namespace vramp::detail
