#pragma once

#include <span>

#include "vramp/device.hpp"

namespace vramp::detail {

/// Host memory that a device's streams reach at the speed of the link; aligned for O_DIRECT.
/// No queued work may still use it at destruction.
class PinnedBuffer {
 public:
  PinnedBuffer(Device& device, std::size_t bytes);
  PinnedBuffer(const PinnedBuffer&) = delete;
  PinnedBuffer& operator=(const PinnedBuffer&) = delete;
  ~PinnedBuffer();

  [[nodiscard]] std::span<std::byte> bytes() const noexcept { return memory_.first(bytes_); }

 private:
  Device& device_;
  std::span<std::byte> memory_;
  std::size_t bytes_;
};

}  // namespace vramp::detail
