#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

namespace vramp {

namespace detail {
class BackendEvent;
class BackendStream;
struct StreamState;
}  // namespace detail

/// A point in a stream's work. One that was never recorded counts as reached.
/// Move-only and thread-safe.
class Event {
 public:
  explicit Event(Device& device);
  Event(Event&& other) noexcept;
  Event& operator=(Event&& other) noexcept;
  ~Event();

  [[nodiscard]] bool done() const;
  void synchronize(const Deadline& deadline = {}) const;

  /// The CUevent, still owned by this object; null on the host.
  [[nodiscard]] void* native_handle() const noexcept;

 private:
  friend class Stream;
  Device* device_;
  std::unique_ptr<detail::BackendEvent> event_;
};

/// What a program will do with a stream's native handle.
enum class HandleUse {
  any,
  never_captured,  ///< A promise that the stream will take part in no graph capture.
};

/// Work that runs in order, while the caller goes on. It is not ordered with CUDA's default stream.
/// Memory given to a call must stay valid, and sources unchanged, until that work is done.
/// Move-only and thread-safe. Queued work still runs after destruction.
class Stream {
 public:
  explicit Stream(Device& device);
  Stream(Stream&& other) noexcept;
  Stream& operator=(Stream&& other) noexcept;
  ~Stream();

  void upload(void* device_target, std::span<const std::byte> source);
  void download(std::span<std::byte> target, const void* device_source);

  /// Between two ranges of this device that do not overlap.
  void copy(void* device_target, const void* device_source, std::size_t bytes);
  void fill(void* device_target, std::byte value, std::size_t bytes);

  /// Moves `event`, of the same device, to the end of the work queued so far.
  void record(Event& event);

  /// Holds later work until the point where `event` is now; recording it again changes nothing.
  void wait(const Event& event);

  [[nodiscard]] bool done() const;
  void synchronize(const Deadline& deadline = {}) const;

  /// The CUstream, still owned by this object; null on the host. Only the driver can tell that a
  /// stream is being captured, so without the promise the memory manager asks it from then on, and
  /// is as slow on this stream as on a native one.
  [[nodiscard]] void* native_handle(HandleUse use = HandleUse::any) const noexcept;

 private:
  friend class StreamView;
  [[nodiscard]] detail::BackendStream& checked() const;
  [[nodiscard]] detail::BackendEvent& checked(const Event& event) const;

  std::unique_ptr<detail::StreamState> state_;
};

/// Names the stream that orders a call: one of vramp's, a native one, or, by default, none.
/// It owns nothing.
class StreamView {
 public:
  StreamView() = default;
  StreamView(const Stream& stream) noexcept : target_(stream.state_.get()), kind_(Kind::own) {}

  /// A CUstream or cudaStream_t of the device's primary context. Null is CUDA's default stream.
  static StreamView native(void* handle) noexcept;

  [[nodiscard]] bool empty() const noexcept { return kind_ == Kind::none; }

  /// As Stream::native_handle; also null if empty.
  [[nodiscard]] void* native_handle(HandleUse use = HandleUse::any) const noexcept;

  [[nodiscard]] detail::StreamState* state() const noexcept {
    return kind_ == Kind::own ? static_cast<detail::StreamState*>(target_) : nullptr;
  }

 private:
  enum class Kind { none, own, native };

  void* target_ = nullptr;
  Kind kind_ = Kind::none;
};

}  // namespace vramp
