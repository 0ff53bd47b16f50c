#pragma once

#include <atomic>
#include <memory>

#include "device/backend.hpp"

namespace vramp::detail {

/// What the memory manager keeps with a stream, so that it finds that without a search.
class StreamTenant {
 public:
  StreamTenant() = default;
  StreamTenant(const StreamTenant&) = delete;
  StreamTenant& operator=(const StreamTenant&) = delete;
  virtual ~StreamTenant() = default;

  /// The last moment at which it may use the stream unasked: that is about to be destroyed, or may
  /// be captured from now on. It can come more than once.
  virtual void evict() noexcept = 0;
};

/// The inside of a Stream, at an address that a move leaves alone. Thread-safe.
struct StreamState {
  explicit StreamState(Device& owner);
  StreamState(const StreamState&) = delete;
  StreamState& operator=(const StreamState&) = delete;
  ~StreamState();

  /// Notes that the program can now begin a capture on it.
  void expose() noexcept;

  Device& device;
  std::unique_ptr<BackendStream> backend;
  std::atomic<bool> exposed{false};

  /// Owned, and set once. Whoever sets it checks `exposed` afterwards.
  std::atomic<StreamTenant*> tenant{nullptr};
};

}  // namespace vramp::detail
