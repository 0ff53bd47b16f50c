#include "bench/limits.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

#include "base/resources.hpp"
#include "bench/tools.hpp"
#include "device/pinned_buffer.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/region.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {
namespace {

struct ReadShape {
  std::size_t threads;
  std::size_t block_bytes;
};

using BlockReader = std::function<void(const SourceFile&, std::span<std::byte>, std::uint64_t)>;

/// Returns the rate.
double read_every_block(const CheckpointInfo& model, ReadShape shape, const Deadline& deadline,
                        const BlockReader& read) {
  std::deque<SourceFile> files;
  std::vector<std::pair<const SourceFile*, std::uint64_t>> blocks;
  std::uint64_t bytes = 0;
  for (const FileInfo& info : model.files) {
    const SourceFile& file = files.emplace_back(info.path);
    for (std::uint64_t at = 0; at < info.bytes; at += shape.block_bytes)
      blocks.emplace_back(&file, at);
    bytes += info.bytes;
  }
  const PinnedBuffer buffers(Device::open("host"), shape.threads * shape.block_bytes);
  return static_cast<double>(bytes) / seconds_for([&] {
           for_each_in_parallel(
               blocks.size(), shape.threads, [&](std::size_t block, std::size_t thread) {
                 deadline.check("the disk");
                 read(*blocks[block].first,
                      buffers.bytes().subspan(thread * shape.block_bytes, shape.block_bytes),
                      blocks[block].second);
               });
         });
}

}  // namespace

double measure_link_rate(Device& device, Direction direction) {
  constexpr std::size_t kBytes = 256 * kMiB;
  constexpr std::size_t kCopies = 8;
  const PinnedBuffer pinned(device, kBytes);
  fill_random(pinned.bytes(), 0);
  const Region region = Region::create(device, kBytes);
  std::vector<Stream> streams;
  const auto count =
      device.kind() == DeviceKind::host ? PipelineOptions::for_this_process().workers : 1;
  while (streams.size() < count) streams.emplace_back(device);

  streams.front().upload(region.data(), pinned.bytes());
  streams.front().synchronize();

  const std::size_t share = kBytes / count;
  double best = 0;
  for (int round = 0; round < 5; ++round) {
    const double seconds = seconds_for([&] {
      for (std::size_t copy = 0; copy < kCopies * count; ++copy) {
        const std::size_t at = copy % count * share;
        if (direction == Direction::upload) {
          streams[copy % count].upload(region.data() + at, pinned.bytes().subspan(at, share));
        } else {
          streams[copy % count].download(pinned.bytes().subspan(at, share), region.data() + at);
        }
      }
      for (const Stream& stream : streams) stream.synchronize();
    });
    best = std::max(best, static_cast<double>(kCopies * count * share) / seconds);
  }
  return best;
}

std::optional<double> measure_disk_rate(const CheckpointInfo& model, const Deadline& deadline) {
  std::atomic<bool> refused{false};
  const auto read = [&](const SourceFile& file, std::span<std::byte> block, std::uint64_t offset) {
    if (file.read_direct(block, offset) == 0) refused = true;
  };
  double best = 0;
  for (const ReadShape shape : {ReadShape{4, 16 * kMiB}, {16, 4 * kMiB}, {64, kMiB}}) {
    best = std::max(best, read_every_block(model, shape, deadline, read));
  }
  return refused ? std::nullopt : std::optional(best);
}

void read_into_page_cache(const CheckpointInfo& model, const Deadline& deadline) {
  read_every_block(model, {usable_cpus(), 4 * kMiB}, deadline,
                   [](const SourceFile& file, std::span<std::byte> block, std::uint64_t offset) {
                     file.read(block.first(std::min(block.size(), file.stamp().bytes - offset)),
                               offset);
                   });
}

bool evict_from_page_cache(const CheckpointInfo& model) {
  return std::all_of(model.files.begin(), model.files.end(), [](const FileInfo& info) {
    const Descriptor file = Descriptor::open(info.path, O_RDONLY);
    fdatasync(file.get());
    posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
    return !SourceFile(info.path).is_cached(0, info.bytes);
  });
}

}  // namespace vramp::detail
