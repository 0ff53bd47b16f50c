#pragma once

#include <span>

#include "vramp/device.hpp"
#include "vramp/op_error.hpp"

namespace vramp::detail {

/// Where a buffer is, and how far it can reach.
struct BufferExtent {
  Device* gpu = nullptr;  ///< Null for host memory.
  std::byte* base = nullptr;
  std::size_t most = 0;
  OpError beyond = OpError::invalid_value;

  /// Both throw Error (invalid_value) for a null pointer. The second also heeds a registration.
  static BufferExtent of_allocation(const void* base);
  static BufferExtent of(const void* base);

  /// Throws Error (`beyond`). It does not call the driver.
  [[nodiscard]] std::span<std::byte> slice(std::size_t offset, std::size_t bytes) const;

  [[nodiscard]] Device& device() const { return gpu != nullptr ? *gpu : Device::open("host"); }
};

}  // namespace vramp::detail
