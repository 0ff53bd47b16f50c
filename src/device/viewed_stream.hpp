#pragma once

#include "device/stream_state.hpp"
#include "vramp/stream.hpp"

// What a StreamView stands for. It must not be empty.

namespace vramp::detail {

/// Every GPU has default streams: those mean `preferred`, or else the calling thread's GPU.
Device& device_of(StreamView stream, Device* preferred = nullptr);

/// Returns `step(BackendStream&)`. `device` is the stream's.
template <class Step>
auto with_stream(Device& device, StreamView stream, Step step) {
  require_own(device);
  if (stream.state() != nullptr) return step(*stream.state()->backend);
  return step(static_cast<BackendStream&>(*device.backend().borrow_stream(stream.native_handle())));
}

}  // namespace vramp::detail
