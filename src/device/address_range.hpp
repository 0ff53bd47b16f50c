#pragma once

#include <map>
#include <span>

#include "device/backing.hpp"

namespace vramp::detail {

/// Reserved addresses, and the backings mapped into them. Breaking one of CUDA's mapping rules
/// throws Error (invalid_argument), on every device. Callers serialize changes.
class AddressRange {
 public:
  AddressRange(Device& device, std::size_t bytes);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;

  /// Waits for the device's queued work, then unmaps everything.
  ~AddressRange();

  /// Maps all of `backing` onto free addresses. It is unusable until set_access(). Only a shareable
  /// backing may be in two places at once.
  void map(std::size_t offset, const Backing& backing);

  /// Removes the whole backing that starts at `offset`. No queued work may still use it.
  void unmap(std::size_t offset);

  /// Applies to all that is mapped.
  void set_access(Access access);

  /// Applies to the backings that start in these bytes.
  void set_access(std::size_t offset, std::size_t bytes, Access access);

  /// Keeps `marker` open until all is unmapped.
  void hold(Descriptor marker) noexcept { marker_ = std::move(marker); }

  [[nodiscard]] std::span<std::byte> addresses() const noexcept { return addresses_; }
  [[nodiscard]] Device& device() const noexcept { return device_; }

 private:
  [[nodiscard]] bool is_gpu() const noexcept { return device_.kind() == DeviceKind::cuda; }
  void remove(std::span<std::byte> mapped) noexcept;

  Device& device_;
  std::span<std::byte> addresses_;
  std::map<std::size_t, std::size_t> mapped_;  // Offset to size.
  Descriptor marker_;
};

}  // namespace vramp::detail
