#pragma once

#include <cstddef>
#include <memory>

#include "vramp/device.hpp"

namespace vramp {

namespace detail {
class AddressRange;
}

/// An address range on a device that never moves, and the memory behind it.
/// Move-only and thread-safe. Destruction waits for the work queued on the device, as cudaFree
/// does, so no kernel or copy loses its memory.
class Region {
 public:
  /// Rounds `bytes` up to the device's granularity (2 MiB), which is also the least size.
  /// Throws OutOfMemory, with nothing left allocated, if the device has no room.
  /// On the host, as with malloc, pages are taken only as they are first written.
  static Region create(Device& device, std::size_t bytes);

  Region(Region&& other) noexcept;
  Region& operator=(Region&& other) noexcept;
  ~Region();

  /// A device address: only on the host device may the CPU dereference it.
  [[nodiscard]] std::byte* data() const noexcept;
  [[nodiscard]] std::size_t size() const noexcept;
  [[nodiscard]] Device& device() const noexcept;

  explicit Region(std::unique_ptr<detail::AddressRange> range) noexcept;

 private:
  std::unique_ptr<detail::AddressRange> range_;
};

}  // namespace vramp
