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

  /// The CUstream, still owned by this object; null on the host.
  [[nodiscard]] void* native_handle() const noexcept;

 private:
  [[nodiscard]] detail::BackendStream& checked() const;
  [[nodiscard]] detail::BackendEvent& checked(const Event& event) const;

  Device* device_;
  std::unique_ptr<detail::BackendStream> stream_;
};

}  // namespace vramp
