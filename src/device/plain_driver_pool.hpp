#pragma once

#include <cstddef>
#include <memory>

#include "vramp/device.hpp"

namespace vramp::detail {

/// What cudaMallocAsync and cudaFreeAsync call, with nothing of vramp's around it, on a pool that
/// keeps its memory. It is there to be measured against. Only the thread that made it may use it,
/// and has the GPU's context current until destruction.
class PlainDriverPool {
 public:
  /// Throws Error (invalid_argument) for the host.
  static std::unique_ptr<PlainDriverPool> create(Device& device);

  PlainDriverPool() = default;
  PlainDriverPool(const PlainDriverPool&) = delete;
  PlainDriverPool& operator=(const PlainDriverPool&) = delete;
  virtual ~PlainDriverPool() = default;

  /// Null if it fails.
  virtual void* allocate(std::size_t bytes, void* native_stream) = 0;
  virtual void free(void* address, void* native_stream) = 0;
};

}  // namespace vramp::detail
