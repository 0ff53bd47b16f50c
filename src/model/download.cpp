// Each connection takes a part of a file at a time. On the host its bytes go straight to the
// tensors. For a GPU or a conversion it gathers them in a buffer, which goes through the transfer
// pipeline.

#include <algorithm>
#include <condition_variable>
#include <cstring>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "base/thread.hpp"
#include "model/conversion.hpp"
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

/// Those of a file's ranges that end after `offset`.
std::span<const FileRange> ranges_from(std::span<const FileRange> ranges, std::uint64_t offset) {
  const auto ends_before = [&](const FileRange& one) { return one.offset + one.bytes <= offset; };
  return {std::ranges::partition_point(ranges, ends_before), ranges.end()};
}

/// The last place, up to `offset`, where the file can be cut without splitting an element that may
/// have to be converted.
std::uint64_t cut_before(std::span<const FileRange> ranges, std::uint64_t offset) {
  ranges = ranges_from(ranges, offset);
  if (ranges.empty() || ranges.front().offset > offset) return offset;
  return offset - ((offset - ranges.front().offset) % sizeof(float));
}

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
    for (std::uint64_t at = of_file.front().offset; at < end; at += parts.back().bytes)
      parts.push_back({&file, of_file, at, cut_before(of_file, std::min(at + step, end)) - at});
    ranges = ranges.subspan(of_file.size());
  }
  return parts;
}

/// Calls `use` for each range that has some of the file's `bytes`, which begin at `offset`. It gets
/// the range, where in the range the overlap begins, and the bytes of the overlap.
template <class Use>
void for_each_overlap(std::span<const FileRange> ranges, std::uint64_t offset,
                      std::string_view bytes, Use use) {
  for (const FileRange& range : ranges_from(ranges, offset)) {
    if (range.offset >= offset + bytes.size()) return;
    const std::uint64_t first = std::max(offset, range.offset);
    const std::uint64_t end = std::min(offset + bytes.size(), range.offset + range.bytes);
    if (first < end) use(range, first - range.offset, bytes.substr(first - offset, end - first));
  }
}

class Download {
 public:
  Download(const OpenCheckpoint& checkpoint, std::span<const FileRange> ranges, Device& device)
      : checkpoint_(checkpoint),
        ranges_(ranges),
        parts_(plan_download(checkpoint, ranges)),
        device_(device) {
    if (checkpoint.reading.dtype.empty()) return;
    to_ = parse_conversion_type(checkpoint.reading.dtype);
    growth_ = static_cast<double>(checkpoint.bytes_on_device()) /
              static_cast<double>(std::max<std::uint64_t>(checkpoint.info.bytes, 1));
  }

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
        if (options.progress && !is_ending_) options.progress(on_device(done_), on_device(total));
      }
    }));
    for (std::thread& thread : threads) thread.join();
    const MutexLock lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
  }

 private:
  /// Estimates what `bytes` of the files take once converted. Progress is reported in that unit,
  /// since the check for room on the host uses it.
  [[nodiscard]] std::uint64_t on_device(std::uint64_t bytes) const {
    return static_cast<std::uint64_t>(static_cast<double>(bytes) * growth_);
  }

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
    const auto flush = [&] {
      const std::size_t whole = cut_before(part.ranges, offset + buffer.size()) - offset;
      upload(part, offset, std::span(buffer).first(whole), deadline);
      offset += whole;
      buffer.erase(0, whole);
    };
    const auto take = [&](std::string_view bytes) {
      done_ += bytes.size();
      if (device_.kind() == DeviceKind::host && !to_) {
        for_each_overlap(part.ranges, offset, bytes,
                         [](const FileRange& range, std::uint64_t at, std::string_view overlap) {
                           std::memcpy(range.target + at, overlap.data(), overlap.size());
                         });
        offset += bytes.size();
        return;
      }
      buffer.reserve(kDownloadBuffer);
      if (buffer.size() + bytes.size() > kDownloadBuffer) flush();
      buffer += bytes;
    };
    part.file->read(client, part.offset, part.bytes, take, deadline);
    if (!buffer.empty()) flush();
  }

  /// `bytes` are the file's from `offset` on.
  void upload(const DownloadPart& part, std::uint64_t offset, std::span<char> bytes,
              const Deadline& deadline) {
    std::vector<CopyRange> unchanged;
    for_each_overlap(
        part.ranges, offset, {bytes.data(), bytes.size()},
        [&](const FileRange& range, std::uint64_t at, std::string_view overlap) {
          if (to_ && converts(stored_type(range), *to_)) {
            upload_converted(range, at, overlap, *to_, deadline);
          } else {
            unchanged.push_back({{range.target + at, overlap.size()}, range.offset + at - offset});
          }
        });
    PlainBytes gathered(std::as_writable_bytes(bytes));
    Pipeline::of(device_).copy(Direction::upload, gathered, unchanged, {deadline});
  }

  void upload_converted(const FileRange& range, std::uint64_t at, std::string_view overlap,
                        DType to, const Deadline& deadline) {
    const DType from = stored_type(range);
    std::vector<std::byte> made(converted_bytes(from, overlap.size(), to));
    convert_elements(from, bytes_of(overlap), to, made);
    PlainBytes source(made);
    const CopyRange place{{range.target + converted_bytes(from, at, to), made.size()}, 0};
    Pipeline::of(device_).copy(Direction::upload, source, {&place, 1}, {deadline});
  }

  [[nodiscard]] DType stored_type(const FileRange& range) const {
    return checkpoint_.info.tensors.at(static_cast<std::size_t>(&range - ranges_.data())).dtype;
  }

  const OpenCheckpoint& checkpoint_;
  std::span<const FileRange> ranges_;
  std::optional<DType> to_;
  double growth_ = 1;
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
  Download(checkpoint, ranges, device).run(options);
}

}  // namespace vramp::detail
