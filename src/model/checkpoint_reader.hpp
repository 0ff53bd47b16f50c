#pragma once

#include "model/open_checkpoint.hpp"
#include "model/slice.hpp"
#include "vramp/bundle.hpp"

namespace vramp::detail {

/// Reads parts of a model into blocks of a device's manager, as load_file does all of it. Each read
/// throws Error (file_changed) if a file has been written to since it was opened. Thread-safe. A
/// reader for the host also works in a forked child, as the workers of a data loader need.
class CheckpointReader {
 public:
  CheckpointReader(std::filesystem::path path, Device& device);
  CheckpointReader(const CheckpointReader&) = delete;
  CheckpointReader& operator=(const CheckpointReader&) = delete;
  ~CheckpointReader() = default;

  [[nodiscard]] const CheckpointInfo& info() const noexcept { return checkpoint_.info; }
  [[nodiscard]] Device& device() const;

  /// The tensors from position `first` up to `end`. One that is small, alone, on the host and
  /// without a tag comes from the process's heap, since the manager would map 2 MiB for it.
  [[nodiscard]] Bundle read(std::size_t first, std::size_t end, const LoadOptions& options) const;

  /// One tensor of `shape`, which has as many elements as the ranges take.
  [[nodiscard]] Bundle read_slice(std::size_t position, std::span<const AxisRange> ranges,
                                  std::vector<std::int64_t> shape,
                                  const LoadOptions& options) const;

  /// A few bytes from each of many places, which tell models of one shape apart.
  [[nodiscard]] std::string sample() const;

  struct Share {
    Bundle bundle;
    std::span<std::byte> memory;      ///< All of its tensors, with the padding between them.
    std::vector<std::size_t> bounds;  ///< Share i is from bounds[i] up to bounds[i + 1] of that.
  };

  /// Allocates every tensor, and reads only one of `count` even shares of their bytes.
  [[nodiscard]] Share read_share(std::size_t index, std::size_t count,
                                 const LoadOptions& options) const;

 private:
  [[nodiscard]] std::vector<TensorInfo> tensors_at(std::size_t first, std::size_t end) const;

  std::filesystem::path path_;
  Device& device_;
  OpenCheckpoint checkpoint_;
};

}  // namespace vramp::detail
