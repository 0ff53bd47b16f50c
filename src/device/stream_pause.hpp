#pragma once

#include <cstddef>
#include <functional>
#include <memory>

#include "vramp/stream.hpp"

namespace vramp::detail {

/// A point at which a stream waits for the host, and copies what the host tells it to.
///
/// Nothing here calls the driver. While a stream waits, any call may wait for it: behind another
/// thread's cudaFree or first launch, or on a stream that shares its hardware queue. Callers
/// serialize.
class StreamPause {
 public:
  /// The two ends of a copy are equal modulo this.
  static constexpr std::size_t kAlignment = 16;

  StreamPause() = default;
  StreamPause(const StreamPause&) = delete;
  StreamPause& operator=(const StreamPause&) = delete;

  /// The stream goes on, whether or not it has got here. No copy may be under way.
  virtual ~StreamPause() = default;

  [[nodiscard]] virtual bool reached() = 0;

  /// Once reached, and one at a time. One end is the device's memory, and one is pinned.
  virtual void begin_copy(std::byte* target, const std::byte* source, std::size_t bytes) = 0;

  /// It returns at once if there is none. Throws Error (device_failure).
  virtual void await_copy() = 0;
};

/// Queues one on a stream of `device`. The first on a GPU loads a kernel, which may wait for that
/// GPU. Throws Error (async_not_supported).
/// `serve` gets it first, since queuing may itself wait for it, as under CUDA_LAUNCH_BLOCKING. If
/// this throws after that, it is never reached.
using ServePause = std::function<void(std::unique_ptr<StreamPause>)>;
void pause_stream(Device& device, StreamView stream, const ServePause& serve);

}  // namespace vramp::detail
