#include "transfer/pinned_reads.hpp"

#include <algorithm>
#include <deque>

#include "base/failure.hpp"
#include "base/stopwatch.hpp"
#include "transfer/pinned_file.hpp"

namespace vramp::detail {
namespace {

/// More threads than this fill the link by copying.
constexpr std::size_t kMostWorkersToOutrun = 8;

/// So many of the pipeline's chunks are pinned as one, and so many of those at a time.
constexpr std::size_t kChunksPinnedAsOne = 16;
constexpr std::size_t kPinnedAtATime = 16;

/// By one thread, out of the page cache.
double seconds_to_copy_a_byte(const ReadChunk& chunk) {
  std::vector<std::byte> buffer(chunk.bytes / kChunksPinnedAsOne);
  return seconds_for([&] { chunk.file->read(buffer, chunk.offset); }) /
         static_cast<double>(buffer.size());
}

/// Returns the seconds that it has spent on pinning and unpinning.
double pin_and_upload(Device& gpu, std::span<const ReadChunk> chunks) {
  const GatePass pass;
  std::deque<PinnedFile> pinned;
  const auto stream = gpu.backend().create_stream();
  double seconds = 0;
  const auto failure = failure_of([&] {
    for (const ReadChunk& chunk : chunks) {
      seconds += seconds_for([&] {
        pinned.emplace_back(gpu, chunk.file->descriptor(), ByteRange{chunk.offset, chunk.bytes});
      });
      stream->copy_all(CopyKind::upload, pinned.back().copies_to(chunk.target, chunk.offset));
    }
  });
  stream->synchronize();
  if (failure) std::rethrow_exception(failure);
  return seconds + seconds_for([&] { pinned.clear(); });
}

FileRange range_of(const ReadChunk& chunk) {
  return {chunk.file, chunk.offset, chunk.bytes, chunk.target.data()};
}

}  // namespace

std::vector<FileRange> read_by_pinning(Device& gpu, std::span<const FileRange> ranges,
                                       const PipelineOptions& options,
                                       const TransferControl& control) {
  const std::size_t chunk_bytes = kChunksPinnedAsOne * options.chunk_bytes;
  const std::uint64_t total = bytes_in(ranges);
  if (gpu.kind() != DeviceKind::cuda || options.workers > kMostWorkersToOutrun ||
      options.read_policy == ReadPolicy::direct || total < kPinnedAtATime * chunk_bytes)
    return {ranges.begin(), ranges.end()};

  std::vector<FileRange> left;
  std::vector<ReadChunk> chunks;
  for (ReadChunk& chunk : plan_reads(ranges, chunk_bytes)) {
    if (!chunk.packed.empty()) {
      std::ranges::copy(chunk.packed, std::back_inserter(left));
    } else if (chunk.bytes < options.chunk_bytes ||
               !chunk.file->is_cached(chunk.offset, chunk.bytes)) {
      left.push_back(range_of(chunk));
    } else {
      chunks.push_back(std::move(chunk));
    }
  }
  std::span<const ReadChunk> rest = chunks;
  double lead = 0;  // The seconds by which it is ahead of the threads.
  const double by_threads =
      rest.empty() ? 0
                   : seconds_to_copy_a_byte(rest.front()) / static_cast<double>(options.workers);
  for (std::uint64_t done = 0; !rest.empty() && lead >= 0;) {
    control.check("the transfer on " + gpu.name());
    const auto batch = rest.first(std::min(rest.size(), done == 0 ? 4 : kPinnedAtATime));
    // The pipeline then reads it, or gives the true error.
    if (failure_of([&] { lead -= pin_and_upload(gpu, batch); })) break;
    for (const ReadChunk& chunk : batch) {
      lead += by_threads * static_cast<double>(chunk.bytes);
      done += chunk.bytes;
    }
    rest = rest.subspan(batch.size());
    if (control.progress) control.progress(done, total);
  }
  std::ranges::transform(rest, std::back_inserter(left), range_of);
  return left;
}

}  // namespace vramp::detail
