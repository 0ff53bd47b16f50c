#pragma once

#include <cstdint>
#include <filesystem>

#include "vramp/deadline.hpp"

// Checkpoints of random bytes, synced to the disk and left in the page cache.

namespace vramp::detail {

inline constexpr std::uint64_t kLlamaBytes = 16'060'522'496;

/// Llama 3 8B's 291 tensors in four shards with an index, its widths scaled to about `bytes`.
void write_llama_shaped(const std::filesystem::path& folder, std::uint64_t bytes,
                        const Deadline& deadline);

/// One file of tensors of up to 1 KiB, of sizes that need padding.
void write_tiny_tensors(const std::filesystem::path& file, std::size_t count,
                        const Deadline& deadline);

}  // namespace vramp::detail
