#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include "base/sizes.hpp"

namespace vramp::detail {

/// Workers share the host's side of a transfer in parts, cut at multiples of this in the file or in
/// the HostBytes. Small parts keep the ring small, whatever the number of workers.
inline constexpr std::size_t kPartBytes = 256 * kKiB;

/// Cuts `bytes`, which start at `offset`, into those parts, and calls `visit(part, its offset)`.
template <class Byte, class Visit>
void for_each_part(std::span<Byte> bytes, std::uint64_t offset, Visit visit) {
  while (!bytes.empty()) {
    const std::size_t count = std::min(bytes.size(), kPartBytes - (offset % kPartBytes));
    visit(bytes.first(count), offset);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

/// The host's end of an upload or a download. Many threads call it at once, for ranges that do not
/// overlap. What it throws ends the transfer.
class HostBytes {
 public:
  HostBytes() = default;
  HostBytes(const HostBytes&) = delete;
  HostBytes& operator=(const HostBytes&) = delete;
  virtual ~HostBytes() = default;

  virtual void get(std::uint64_t offset, std::span<std::byte> target) = 0;
  virtual void put(std::uint64_t offset, std::span<const std::byte> source) = 0;

  /// Whether a put() waits for a disk, which wants many bytes in flight.
  [[nodiscard]] virtual bool waits_for_disk() const noexcept { return false; }
};

/// Over memory that stays the caller's.
class PlainBytes final : public HostBytes {
 public:
  explicit PlainBytes(std::span<std::byte> memory) : memory_(memory) {}

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  std::span<std::byte> memory_;
};

}  // namespace vramp::detail
