#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "device/packing.hpp"
#include "transfer/source_file.hpp"

// Cuts transfers into chunks that each fit a slot of the disk lane. Pure.

namespace vramp::detail {

struct FileRange {
  const SourceFile* file = nullptr;
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
  std::byte* target = nullptr;  ///< On the device.
  std::size_t padding = 0;      ///< Bytes after the target's end that may be set to zero.
  std::size_t file_number = 0;  ///< The caller's own. A file on a server has only this.
};

struct CopyRange {
  std::span<std::byte> device;
  std::uint64_t offset = 0;  ///< At the host's end.

  /// The driver refuses a copy from one allocation of cudaMalloc into the next, even if they touch.
  bool may_begin_allocation = false;

  /// With this, `device` is the packed_end_of() a chunk. A download packs the chunk on its way. An
  /// upload fills only that end, which the caller then has to unpack.
  Packing packing{};
};

/// One read, and one copy to the device.
struct ReadChunk {
  const SourceFile* file = nullptr;
  std::uint64_t offset = 0;
  std::size_t bytes = 0;
  std::span<std::byte> target;

  /// Small neighbours in the file that have padding between them on the device, if that is what the
  /// chunk holds. The target then covers the padding too.
  std::vector<FileRange> packed;

  /// The whole blocks around the chunk.
  [[nodiscard]] std::uint64_t block_offset() const noexcept;
  [[nodiscard]] std::size_t block_bytes() const noexcept;

  /// Where the chunk starts within them.
  [[nodiscard]] std::size_t skew() const noexcept { return offset - block_offset(); }

  /// Turns the bytes as read, at the start of `staged`, into the target's contents.
  void spread(std::span<std::byte> staged) const noexcept;
};

/// Of the device's memory, whether or not the ranges are packed on their way.
std::uint64_t bytes_in(std::span<const CopyRange> ranges);
std::uint64_t bytes_in(std::span<const FileRange> ranges);

/// Ranges that follow each other are joined. With its skew, every chunk fits in `chunk_bytes`,
/// which is a multiple of kDiskBlock.
std::vector<ReadChunk> plan_reads(std::span<const FileRange> ranges, std::size_t chunk_bytes);

/// Cuts at the multiples of `chunk_bytes` at the host's end. A packed range stays whole.
std::vector<CopyRange> plan_copies(std::span<const CopyRange> ranges, std::size_t chunk_bytes);

}  // namespace vramp::detail
