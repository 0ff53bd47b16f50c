#pragma once

#include <vector>

#include "device/backend.hpp"

namespace vramp::detail {

/// A range of a file, mapped for reading and pinned. No CPU touches the mapping, so the file may be
/// truncated.
class PinnedFile {
 public:
  /// Throws Error.
  PinnedFile(Device& device, int fd, ByteRange range);
  PinnedFile(const PinnedFile&) = delete;
  PinnedFile& operator=(const PinnedFile&) = delete;
  ~PinnedFile();

  /// The copies that fill `target` from that offset in the file. Throws Error (invalid_argument) if
  /// they would leave the range.
  [[nodiscard]] std::vector<OneCopy> copies_to(std::span<std::byte> target,
                                               std::uint64_t offset) const;

 private:
  void release() noexcept;

  Device& device_;
  std::uint64_t start_;  // Of the mapping, in the file.
  std::size_t bytes_;
  std::span<std::byte> mapping_;
  std::size_t pinned_ = 0;
};

}  // namespace vramp::detail
