#pragma once

#include <memory>

#include "device/backend.hpp"

namespace vramp::detail {

/// A whole piece of physical memory. A mapping or a descriptor keeps the memory alive without this
/// object. Move-only.
class Backing {
 public:
  /// `bytes` is a positive multiple of the granularity. Throws OutOfMemory.
  static Backing create(Device& device, std::size_t bytes, Sharing sharing);

  /// Memory that some process exported from the same device. `fd` stays the caller's.
  static Backing import(Device& device, int fd, std::size_t bytes);

  /// Only for memory that this process created as shareable.
  [[nodiscard]] Descriptor export_descriptor() const;

  [[nodiscard]] std::size_t size() const noexcept { return bytes_; }

 private:
  friend class AddressRange;
  Backing(Device& device, std::unique_ptr<BackendMemory> memory, std::size_t bytes,
          Sharing sharing);

  Device* device_;
  std::unique_ptr<BackendMemory> memory_;
  std::size_t bytes_;
  Sharing sharing_;
};

/// Throws Error (invalid_argument) unless `bytes` is a positive multiple of the granularity.
void require_granular(Device& device, std::size_t bytes);

}  // namespace vramp::detail
