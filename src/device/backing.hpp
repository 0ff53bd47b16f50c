#pragma once

#include <memory>

#include "device/backend.hpp"
#include "device/memory_cap.hpp"

namespace vramp::detail {

/// A whole piece of physical memory. A mapping or a descriptor keeps the memory alive without this
/// object. Move-only.
///
/// A suspension sees only memory that is mapped. So make and map shared memory on a GPU
/// under one GpuPass.
class Backing {
 public:
  /// A suspension replaces it.
  using Hold = std::unique_ptr<BackendMemory>;

  /// `bytes` is a positive multiple of the granularity. Throws OutOfMemory.
  static Backing create(Device& device, std::size_t bytes, Sharing sharing);

  /// Memory that some process exported from the same device. `fd` stays the caller's.
  static Backing import(Device& device, int fd, std::size_t bytes);

  Backing(Backing&& other) noexcept = default;
  Backing& operator=(Backing&& other) noexcept;  ///< The old memory goes with `other`.
  ~Backing();

  /// Only for memory that this process created as shareable.
  [[nodiscard]] Descriptor export_descriptor() const;

  [[nodiscard]] std::size_t size() const noexcept { return bytes_; }

 private:
  friend class AddressRange;
  Backing(Device& device, Hold memory, std::size_t bytes, Sharing sharing);

  Device* device_;
  std::shared_ptr<Hold> memory_;
  std::shared_ptr<const Descriptor> shared_;  // On a GPU, for importing it again.
  CapCharge charge_;
  std::size_t bytes_;
  Sharing sharing_;
};

/// Throws Error (invalid_argument) unless `bytes` is a positive multiple of the granularity.
void require_granular(Device& device, std::size_t bytes);

}  // namespace vramp::detail
