#include "device/halt.hpp"

#include "device/cuda/cuda_halt.hpp"
#include "device/host/host_stream.hpp"
#include "device/stream_state.hpp"

namespace vramp::detail {

void halt_stream(Device& device, StreamView stream, const ServeHalt& serve) {
  require_own(device);
  if (device.kind() == DeviceKind::host) {
    serve(halt_host_stream(*stream.state()->backend));
    return;
  }
  halt_cuda_stream(
      device,
      stream.state() != nullptr ? stream.state()->backend->native_handle() : stream.native_handle(),
      serve);
}

}  // namespace vramp::detail
