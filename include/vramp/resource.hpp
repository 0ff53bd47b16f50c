#pragma once

#include <cstddef>
#include <memory>
#include <system_error>

#include "vramp/device.hpp"
#include "vramp/stream.hpp"

namespace vramp {

/// What the current resource says to being replaced.
enum class Handover { granted, not_now, never };

/// A source of one device's memory, in stream order: a block may be used by the work queued on the
/// stream between its allocation and its deallocation, and by other work that is ordered between
/// the two. With no stream, any work may use it at once, and deallocation waits for the device.
/// Implementations are thread-safe.
class Resource {
 public:
  virtual ~Resource();

  /// Aligned to 256 bytes. Null for 0 bytes. Throws OutOfMemory.
  virtual void* allocate(std::size_t bytes, StreamView stream) = 0;

  /// `bytes` is what was asked for. Null is ignored. After an error nothing has changed.
  virtual std::error_code deallocate(void* address, std::size_t bytes,
                                     StreamView stream) noexcept = 0;

  /// Asked before another resource becomes current. Throwing means not_now.
  virtual Handover hand_over() { return Handover::granted; }

 protected:
  Resource() = default;
  Resource(const Resource&) = default;
  Resource& operator=(const Resource&) = default;
};

/// Where adapters allocate unless told otherwise. Until it is replaced, the device's Manager.
/// Whoever allocates keeps the pointer, to give the block back to the same resource.
std::shared_ptr<Resource> current_resource(Device& device);

/// Returns the one before. Null means the Manager. Throws Error (refused) if the one before does
/// not hand over.
std::shared_ptr<Resource> set_current_resource(Device& device, std::shared_ptr<Resource> resource);

}  // namespace vramp
