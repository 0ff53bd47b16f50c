#include "device/relay.hpp"

#include <array>

#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/kernel_module.hpp"
#include "device/stream_state.hpp"

namespace vramp::detail {

void relay(const Stream& stream, void* target, const void* source, std::size_t bytes,
           unsigned times) {
  Backend& gpu = StreamView(stream).state()->device.backend();
  Context& context = context_of(gpu);
  auto& module =
      gpu.services().get<KernelModule>([&] { return std::make_shared<KernelModule>(context); });
  std::size_t stride = bytes / sizeof(std::uint64_t) / kRelayWords;
  std::array<void*, 4> parameters{static_cast<void*>(&target), static_cast<void*>(&source), &stride,
                                  &times};
  context.call("launch a kernel", &Driver::cuLaunchKernel, module.function("vramp_relay"), 1U, 1U,
               1U, static_cast<unsigned>(kRelayWords), 1U, 1U, 0U,
               static_cast<CUstream>(stream.native_handle(HandleUse::never_captured)),
               parameters.data(), nullptr);
}

}  // namespace vramp::detail
