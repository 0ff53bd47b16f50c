#pragma once

// A memory resource for NVIDIA's CCCL (libcu++, Thrust, CUB) and what builds on it. Alone among
// vramp's headers it needs CCCL's, so vramp.hpp leaves it out. It has the member functions of CCCL
// 3.0, which wants LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE defined, and those of 3.1 on.

#include <cuda/memory_resource>
#include <cuda/version>
#if __has_include(<cuda/stream>)
#include <cuda/stream>
#else
#include <cuda/stream_ref>
#endif

#include <cstddef>
#include <memory>
#include <tuple>
#include <utility>

#include "vramp/error.hpp"
#include "vramp/resource.hpp"

namespace vramp {

/// A cheap handle. Two are equal if they allocate from the same Resource.
class CcclResource {
 public:
  /// From the resource that is current now.
  explicit CcclResource(Device& device) : resource_(current_resource(device)) {}
  explicit CcclResource(std::shared_ptr<Resource> resource) : resource_(std::move(resource)) {}

  /// Alignments over this throw Error (invalid_argument).
  static constexpr std::size_t kAlignment = 256;

#if CCCL_VERSION >= 3001000
  void* allocate_sync(std::size_t bytes, std::size_t alignment = kAlignment) {
    return take(bytes, alignment, {});
  }
  void* allocate(cuda::stream_ref stream, std::size_t bytes, std::size_t alignment = kAlignment) {
    return take(bytes, alignment, StreamView::native(stream.get()));
  }
  void deallocate_sync(void* address, std::size_t bytes,
                       std::size_t /*alignment*/ = kAlignment) noexcept {
    std::ignore = resource_->deallocate(address, bytes, {});
  }
  void deallocate(cuda::stream_ref stream, void* address, std::size_t bytes,
                  std::size_t /*alignment*/ = kAlignment) noexcept {
    std::ignore = resource_->deallocate(address, bytes, StreamView::native(stream.get()));
  }
#else
  void* allocate(std::size_t bytes, std::size_t alignment = kAlignment) {
    return take(bytes, alignment, {});
  }
  void* allocate_async(std::size_t bytes, std::size_t alignment, cuda::stream_ref stream) {
    return take(bytes, alignment, StreamView::native(stream.get()));
  }
  void deallocate(void* address, std::size_t bytes,
                  std::size_t /*alignment*/ = kAlignment) noexcept {
    std::ignore = resource_->deallocate(address, bytes, {});
  }
  void deallocate_async(void* address, std::size_t bytes, std::size_t /*alignment*/,
                        cuda::stream_ref stream) noexcept {
    std::ignore = resource_->deallocate(address, bytes, StreamView::native(stream.get()));
  }
#endif

  friend bool operator==(const CcclResource&, const CcclResource&) = default;
  friend void get_property(const CcclResource& /*self*/,
                           cuda::mr::device_accessible /*property*/) noexcept {}

 private:
  void* take(std::size_t bytes, std::size_t alignment, StreamView stream) {
    if (alignment == 0 || kAlignment % alignment != 0) {
      throw Error(Errc::invalid_argument, "alignment",
                  "vramp aligns to powers of two up to 256 bytes");
    }
    return resource_->allocate(bytes, stream);
  }

  std::shared_ptr<Resource> resource_;
};

}  // namespace vramp
