#include "device/halt.hpp"

#include "device/cuda/cuda_halt.hpp"
#include "device/host/host_stream.hpp"
#include "device/stream_state.hpp"

namespace vramp::detail {

std::unique_ptr<Halt> halt_stream(Device& device, StreamView stream) {
  require_own(device);
  if (device.kind() == DeviceKind::host) return halt_host_stream(*stream.state()->backend);
  return halt_cuda_stream(device, stream.state() != nullptr
                                      ? stream.state()->backend->native_handle()
                                      : stream.native_handle());
}

}  // namespace vramp::detail
