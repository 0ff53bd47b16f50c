#include "transfer/plan.hpp"

#include <algorithm>
#include <cstring>

#include "base/sizes.hpp"

namespace vramp::detail {
namespace {

bool follows_in_file(const FileRange& last, const FileRange& next) {
  return next.file == last.file && next.offset == last.offset + last.bytes;
}

std::vector<FileRange> join_neighbours(std::span<const FileRange> ranges) {
  std::vector<FileRange> runs;
  runs.reserve(ranges.size());
  for (const FileRange& range : ranges) {
    if (range.bytes == 0) continue;
    if (!runs.empty() && follows_in_file(runs.back(), range) &&
        range.target == runs.back().target + runs.back().bytes) {
      runs.back().bytes += range.bytes;
      runs.back().padding = range.padding;
    } else {
      runs.push_back(range);
    }
  }
  return runs;
}

bool try_to_pack(ReadChunk& chunk, const FileRange& run, std::size_t chunk_bytes) {
  if (chunk.packed.empty()) return false;
  const FileRange& last = chunk.packed.back();
  const std::byte* end = last.target + last.bytes;
  if (!follows_in_file(last, run) || run.target < end || run.target > end + last.padding) {
    return false;
  }
  const auto span = static_cast<std::size_t>(run.target - chunk.target.data()) + run.bytes;
  if (chunk.skew() + span > chunk_bytes) return false;
  chunk.bytes += run.bytes;
  chunk.target = {chunk.target.data(), span};
  chunk.packed.push_back(run);
  return true;
}

}  // namespace

std::uint64_t ReadChunk::block_offset() const noexcept { return round_down(offset, kDiskBlock); }
std::size_t ReadChunk::block_bytes() const noexcept { return round_up(skew() + bytes, kDiskBlock); }

void ReadChunk::spread(std::span<std::byte> staged) const noexcept {
  // Last first: each part moves towards the end, over bytes that have moved already.
  std::size_t filled_from = target.size();
  for (auto part = packed.rbegin(); part != packed.rend(); ++part) {
    const auto to = static_cast<std::size_t>(part->target - target.data());
    std::memmove(&staged[to], &staged[part->offset - offset], part->bytes);
    std::memset(staged.data() + to + part->bytes, 0, filled_from - to - part->bytes);
    filled_from = to;
  }
}

std::uint64_t bytes_in(std::span<const CopyRange> ranges) {
  std::uint64_t bytes = 0;
  for (const CopyRange& range : ranges) bytes += chunk_around(range.device, range.packing).size();
  return bytes;
}

std::uint64_t bytes_in(std::span<const FileRange> ranges) {
  std::uint64_t bytes = 0;
  for (const FileRange& range : ranges) bytes += range.bytes;
  return bytes;
}

std::vector<ReadChunk> plan_reads(std::span<const FileRange> ranges, std::size_t chunk_bytes) {
  // Below this, a read and a copy of its own cost a range more than moving it within the slot.
  const std::size_t small = chunk_bytes / 16;
  std::vector<ReadChunk> chunks;
  for (const FileRange& run : join_neighbours(ranges)) {
    if (run.bytes < small) {
      if (chunks.empty() || !try_to_pack(chunks.back(), run, chunk_bytes)) {
        chunks.push_back({run.file, run.offset, run.bytes, {run.target, run.bytes}, {run}});
      }
      continue;
    }
    // Cuts fall on the file's own multiples of a chunk, so disk reads are aligned and disjoint.
    for (std::size_t done = 0; done < run.bytes;) {
      const std::uint64_t offset = run.offset + done;
      const std::size_t bytes = std::min(run.bytes - done, chunk_bytes - (offset % chunk_bytes));
      chunks.push_back({run.file, offset, bytes, {run.target + done, bytes}, {}});
      done += bytes;
    }
  }
  return chunks;
}

std::vector<CopyRange> plan_copies(std::span<const CopyRange> ranges, std::size_t chunk_bytes) {
  std::vector<CopyRange> chunks;
  for (const CopyRange& range : ranges) {
    if (range.packing) {
      chunks.push_back(range);
      continue;
    }
    for (std::size_t done = 0; done < range.device.size(); done += chunks.back().device.size()) {
      const std::uint64_t offset = range.offset + done;
      const std::size_t most = chunk_bytes - (offset % chunk_bytes);
      chunks.push_back({range.device.subspan(done, std::min(most, range.device.size() - done)),
                        offset, range.may_begin_allocation && done == 0});
    }
  }
  return chunks;
}

}  // namespace vramp::detail
