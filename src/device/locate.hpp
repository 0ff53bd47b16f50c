#pragma once

#include <span>

#include "vramp/device.hpp"

namespace vramp::detail {

struct Whereabouts {
  Device* gpu = nullptr;  ///< Null for host memory.

  /// What the address lies in on that GPU: an allocation, or reserved addresses.
  std::span<std::byte> allocation;
};

/// It starts no driver that the process has not started. Thread-safe.
Whereabouts locate(const void* address);

}  // namespace vramp::detail
