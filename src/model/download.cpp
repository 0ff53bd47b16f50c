// Each connection takes a part of a file at a time. On the host its bytes go straight to the
// tensors. For a GPU it gathers them in a buffer, which goes through the transfer pipeline.

#include <algorithm>
#include <condition_variable>
#include <cstring>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/thread.hpp"
#include "model/remote_checkpoint.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {
namespace {

// A connection to S3 carries about 100 MB/s, whatever the network could.
constexpr std::size_t kMostConnections = 32;
constexpr std::uint64_t kLargestDownloadPart = 32 * kMiB;
constexpr std::size_t kDownloadBuffer = 8 * kMiB;

struct DownloadPart {
  const RemoteFile* file = nullptr;
  std::span<const FileRange> ranges;  // All of that file's.
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
};

std::vector<DownloadPart> plan_download(const OpenCheckpoint& checkpoint,
                                        std::span<const FileRange> ranges) {
  const std::uint64_t usual = std::clamp<std::uint64_t>(bytes_in(ranges) / (2 * kMostConnections),
                                                        2 * kMiB, kLargestDownloadPart);
  std::vector<DownloadPart> parts;
  while (!ranges.empty()) {
    const std::size_t number = ranges.front().file_number;
    const auto is_another = [&](const FileRange& one) { return one.file_number != number; };
    const std::span of_file(ranges.begin(), std::ranges::find_if(ranges, is_another));
    const RemoteFile& file = *checkpoint.remote_files.at(number);
    const std::uint64_t end = of_file.back().offset + of_file.back().bytes;
    const std::uint64_t step = file.has_ranges() ? usual : file.size();
    for (std::uint64_t at = of_file.front().offset; at < end; at += step)
      parts.push_back({&file, of_file, at, std::min(step, end - at)});
    ranges = ranges.subspan(of_file.size());
  }
  return parts;
}

/// Where the file's `count` bytes from `offset` on belong. Each has its offset among those bytes.
std::vector<CopyRange> places_of(std::span<const FileRange> ranges, std::uint64_t offset,
                                 std::size_t count) {
  std::vector<CopyRange> places;
  const auto ends_before = [&](const FileRange& one) { return one.offset + one.bytes <= offset; };
  for (auto range = std::ranges::partition_point(ranges, ends_before);
       range != ranges.end() && range->offset < offset + count; ++range) {
    const std::uint64_t first = std::max(offset, range->offset);
    const std::uint64_t end = std::min(offset + count, range->offset + range->bytes);
    if (first < end)
      places.push_back({{range->target + (first - range->offset), end - first}, first - offset});
  }
  return places;
}

class Download {
 public:
  Download(std::vector<DownloadPart> parts, Device& device)
      : parts_(std::move(parts)), device_(device) {}

  void run(const LoadOptions& options) {
    std::uint64_t total = 0;
    for (const DownloadPart& part : parts_) total += part.bytes;
    std::vector<std::thread> threads;
    note_failure(failure_of([&] {
      while (threads.size() < std::min(kMostConnections, parts_.size()))
        threads.push_back(start_thread("vramp-download", [this] { serve(); }));
      for (bool is_over = false; !is_over;) {
        is_over = await_end_of(threads.size());
        options.deadline.check("the download");
        if (options.progress && !is_ending_) options.progress(done_, total);
      }
    }));
    for (std::thread& thread : threads) thread.join();
    const MutexLock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  bool await_end_of(std::size_t threads) {
    MutexLock lock(mutex_);
    return changed_.wait_for(lock, std::chrono::milliseconds(50),
                             [&]() REQUIRES(mutex_) { return ended_ == threads; });
  }

  void note_failure(const std::exception_ptr& failure) {
    const MutexLock lock(mutex_);
    if (!failure_) failure_ = failure;
    is_ending_ = failure_ != nullptr;
  }

  void serve() noexcept {
    note_failure(failure_of([&] {
      HttpClient client;
      std::string buffer;
      for (std::size_t next = next_++; next < parts_.size() && !is_ending_; next = next_++)
        fetch(parts_[next], client, buffer);
    }));
    const MutexLock lock(mutex_);
    ++ended_;
    changed_.notify_one();
  }

  void fetch(const DownloadPart& part, HttpClient& client, std::string& buffer) {
    const Deadline deadline = Deadline().or_when([this] { return is_ending_.load(); });
    std::uint64_t offset = part.offset;
    const auto upload = [&] {
      PlainBytes gathered(std::as_writable_bytes(std::span(buffer)));
      Pipeline::of(device_).copy(Direction::upload, gathered,
                                 places_of(part.ranges, offset, buffer.size()), {deadline});
      offset += buffer.size();
      buffer.clear();
    };
    const auto take = [&](std::string_view bytes) {
      done_ += bytes.size();
      if (device_.kind() == DeviceKind::host) {
        for (const CopyRange& place : places_of(part.ranges, offset, bytes.size()))
          std::memcpy(place.device.data(), &bytes[place.offset], place.device.size());
        offset += bytes.size();
        return;
      }
      buffer.reserve(kDownloadBuffer);
      if (buffer.size() + bytes.size() > kDownloadBuffer) upload();
      buffer += bytes;
    };
    part.file->read(client, part.offset, part.bytes, take, deadline);
    if (!buffer.empty()) upload();
  }

  std::vector<DownloadPart> parts_;
  Device& device_;
  std::atomic<std::size_t> next_{0};
  std::atomic<std::uint64_t> done_{0};
  std::atomic<bool> is_ending_{false};
  Mutex mutex_;
  std::condition_variable changed_;
  std::size_t ended_ GUARDED_BY(mutex_) = 0;
  std::exception_ptr failure_ GUARDED_BY(mutex_);
};

}  // namespace

void download_ranges(const OpenCheckpoint& checkpoint, std::span<const FileRange> ranges,
                     Device& device, const LoadOptions& options) {
  Download(plan_download(checkpoint, ranges), device).run(options);
}

}  // namespace vramp::detail
