#pragma once

#include <memory>
#include <span>

#include "base/sizes.hpp"
#include "device/backend.hpp"

namespace vramp::detail {

inline constexpr std::size_t kHugePage = 2 * kMiB;

/// Anonymous memory that starts on a huge page. `bytes` is a multiple of one; munmap() frees it.
std::span<std::byte> map_huge_aligned(std::size_t bytes, int protection);

/// Commits the pages of memory that is about to be overwritten, in one call instead of a fault
/// each.
void prepare_for_writing(std::span<std::byte> memory) noexcept;

/// Anonymous pages or memory files mapped into reserved addresses, and a thread for each stream.
std::unique_ptr<Backend> make_host_backend();

}  // namespace vramp::detail
