#include "snapshot/image.hpp"

#include <algorithm>
#include <condition_variable>
#include <thread>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/mutex.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

// Each transfer has a pipeline of its own, so that a program which never asked for vramp is left
// with no workers and no pinned memory.

namespace vramp::detail {
namespace {

std::vector<std::byte*> private_chunks(std::span<const Mapping> mappings, std::size_t chunk_bytes) {
  std::vector<std::byte*> chunks;
  for (const Mapping& mapping : mappings) {
    for (std::size_t at = 0; !mapping.shared && at < mapping.addresses.size(); at += chunk_bytes)
      chunks.push_back(&mapping.addresses[at]);
  }
  return chunks;
}

std::uint64_t bytes_in(std::span<const CopyRange> ranges) {
  std::uint64_t bytes = 0;
  for (const CopyRange& range : ranges) bytes += range.device.size();
  return bytes;
}

/// Maps memory again on a thread of its own, so that the first can be filled meanwhile.
/// Destruction takes it all off the GPU again, unless keep() was called.
class Remapping {
 public:
  Remapping(Device& gpu, std::span<const Mapping> mappings)
      : gpu_(gpu), mappings_(mappings), thread_(start_thread("vramp-map", [this] { run(); })) {}
  Remapping(const Remapping&) = delete;
  Remapping& operator=(const Remapping&) = delete;

  ~Remapping() {
    ending_ = true;
    thread_.join();
    if (kept_) return;
    gpu_.backend().drain();
    for (const Mapping& mapping : mappings_.first(mapped_)) mapping.evacuate();
  }

  /// Those that have been mapped since the last call; empty once there are no more.
  std::span<const Mapping> await_more() {
    MutexLock lock(mutex_);
    changed_.wait(lock, [&]() REQUIRES(mutex_) {
      return failure_ || mapped_ > given_ || given_ == mappings_.size();
    });
    if (failure_) std::rethrow_exception(failure_);
    const std::size_t first = std::exchange(given_, mapped_);
    return mappings_.subspan(first, given_ - first);
  }

  void keep() noexcept { kept_ = true; }

 private:
  void run() noexcept {
    exempt_this_thread();
    for (const Mapping& mapping : mappings_) {
      auto failure = failure_of([&] { mapping.reinstate(); });
      const MutexLock lock(mutex_);
      failure_ = std::move(failure);
      if (!failure_) ++mapped_;
      changed_.notify_one();
      if (failure_ || ending_) return;
    }
  }

  Device& gpu_;
  std::span<const Mapping> mappings_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::size_t mapped_ GUARDED_BY(mutex_) = 0;
  std::size_t given_ GUARDED_BY(mutex_) = 0;
  std::exception_ptr failure_ GUARDED_BY(mutex_);
  std::atomic<bool> ending_{false};
  bool kept_ = false;
  std::thread thread_;
};

}  // namespace

std::uint64_t Image::survey(std::span<const Mapping> mappings, const Deadline& deadline) {
  const std::size_t chunk_bytes = gpu_.backend().granularity();
  is_surveyed_ = false;
  if (!std::exchange(is_whole_, false)) snapshot_ = std::make_unique<Snapshot>();

  const std::vector<std::byte*> chunks = private_chunks(mappings, chunk_bytes);
  std::optional<std::vector<Fingerprint>> prints;
  try {
    prints = fingerprint_chunks(gpu_, chunks, chunk_bytes, fingerprint_key_);
  } catch (const Error& error) {
    log(text("every chunk is copied, since none has a fingerprint: {}", error.what()));
  }
  std::vector<Snapshot::Range> ranges;
  ranges.reserve(chunks.size());
  for (std::size_t i = 0; i < chunks.size(); ++i)
    ranges.push_back(
        {{chunks[i], chunk_bytes}, prints ? std::optional((*prints)[i]) : std::nullopt});
  const std::uint64_t bytes =
      snapshot_->survey(ranges, [&](HostBytes& files, std::span<const CopyRange> candidates) {
        Pipeline(gpu_, PipelineOptions::for_this_process())
            .copy(Direction::download, files, candidates, {.deadline = deadline});
      });
  is_whole_ = is_surveyed_ = true;
  return bytes;
}

std::vector<CopyRange> Image::plan(std::span<const Mapping> mappings,
                                   const std::filesystem::path& folder, const Deadline& deadline) {
  if (!std::exchange(is_surveyed_, false)) survey(mappings, deadline);
  is_whole_ = false;
  return snapshot_->plan_save(folder);
}

std::uint64_t Image::save(std::vector<Mapping> mappings, const std::filesystem::path& folder,
                          const Deadline& deadline) {
  const std::vector<CopyRange> downloads = plan(mappings, folder, deadline);
  if (!downloads.empty()) {
    Pipeline(gpu_, PipelineOptions::for_this_process())
        .copy(Direction::download, *snapshot_, downloads, {.deadline = deadline});
    snapshot_->commit();
  }
  is_whole_ = true;
  mappings_ = std::move(mappings);
  return bytes_in(downloads);
}

std::uint64_t Image::save_and_evacuate(std::vector<Mapping> mappings,
                                       const std::filesystem::path& folder,
                                       const std::function<void()>& freed) {
  constexpr std::size_t kParts = 16;
  const std::vector<CopyRange> downloads = plan(mappings, folder, {});
  std::size_t total = 0;
  for (const Mapping& mapping : mappings) total += mapping.addresses.size();
  mappings_.reserve(mappings.size());
  std::optional<Pipeline> pipeline;
  auto next = downloads.begin();
  for (auto first = mappings.begin(), last = first; first != mappings.end(); freed()) {
    const auto start = next;
    for (std::size_t bytes = 0; last != mappings.end() && bytes <= total / kParts / 2; ++last) {
      const std::span<std::byte> range = last->addresses;
      bytes += range.size();
      while (next != downloads.end() && next->device.data() >= range.data() &&
             next->device.data() < range.data() + range.size())
        ++next;
    }
    if (next != start) {
      if (!pipeline) pipeline.emplace(gpu_, PipelineOptions::for_this_process());
      pipeline->copy(Direction::download, *snapshot_, {start, next});
      snapshot_->commit();
    }
    for (; first != last; ++first) mappings_.emplace_back(std::move(*first)).evacuate();
  }
  is_whole_ = true;
  return bytes_in(downloads);
}

void Image::finish() noexcept {
  mappings_.clear();
  is_surveyed_ = false;
  if (!is_whole_) snapshot_ = nullptr;
  if (snapshot_) snapshot_->close_files();
}

void Image::drop_copy() noexcept {
  if (snapshot_) snapshot_->drop_copy();
}

void Image::evacuate() noexcept {
  for (const Mapping& mapping : mappings_) mapping.evacuate();
}

std::uint64_t Image::wake() {
  if (mappings_.empty()) return 0;
  Remapping remapping(gpu_, mappings_);
  Pipeline pipeline(gpu_, PipelineOptions::for_this_process());
  const auto stream = gpu_.backend().create_stream();
  std::uint64_t copied = 0;
  for (auto batch = remapping.await_more(); !batch.empty(); batch = remapping.await_more())
    copied += refill(batch, pipeline, *stream);
  stream->synchronize();
  for (const Mapping& mapping : mappings_) {
    if (!mapping.shared && mapping.access == Access::read)
      gpu_.backend().set_access(mapping.addresses, Access::read);
  }
  remapping.keep();
  return copied;
}

std::uint64_t Image::refill(std::span<const Mapping> batch, Pipeline& pipeline,
                            BackendStream& stream) {
  const std::size_t chunk_bytes = gpu_.backend().granularity();
  std::vector<CopyRange> uploads;
  for (const Mapping& mapping : batch) {
    // One fill must not span two mappings, which may be of different address ranges.
    std::vector<std::span<std::byte>> chunks;
    for (std::byte* chunk : private_chunks({&mapping, 1}, chunk_bytes))
      chunks.emplace_back(chunk, chunk_bytes);
    std::ranges::copy(snapshot_->begin_restoring(chunks, stream), std::back_inserter(uploads));
  }
  pipeline.copy(Direction::upload, *snapshot_, uploads);
  return bytes_in(uploads);
}

}  // namespace vramp::detail
