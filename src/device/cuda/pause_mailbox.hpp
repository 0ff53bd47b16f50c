#pragma once

#include <cstdint>

// kernels.cu includes this too.

namespace vramp::detail {

/// What a paused stream's kernel and the host tell each other, in pinned host memory.
struct alignas(64) PauseMailbox {
  static constexpr std::uint32_t kLeave = UINT32_MAX;

  // The host's. It fills in a copy, then counts it in `posted`.
  std::uint64_t target;
  std::uint64_t source;
  std::uint32_t bytes;
  std::uint32_t posted;

  // The kernel's.
  std::uint32_t arrived;
  std::uint32_t copied;
  std::uint32_t left;
};

}  // namespace vramp::detail
