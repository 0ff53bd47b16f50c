#include "device/stream_pause.hpp"

#include "device/cuda/cuda_stream_pause.hpp"
#include "device/host/host_stream.hpp"
#include "device/stream_state.hpp"

namespace vramp::detail {

void pause_stream(Device& device, StreamView stream, const ServePause& serve) {
  require_own(device);
  if (device.kind() == DeviceKind::host) {
    serve(pause_host_stream(*stream.state()->backend));
    return;
  }
  pause_cuda_stream(
      device,
      stream.state() != nullptr ? stream.state()->backend->native_handle() : stream.native_handle(),
      serve);
}

}  // namespace vramp::detail
