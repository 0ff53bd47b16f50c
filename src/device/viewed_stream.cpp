#include "device/viewed_stream.hpp"

#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"

namespace vramp::detail {

Device& device_of(StreamView stream, Device* preferred) {
  if (stream.state() != nullptr) return stream.state()->device;
  constexpr std::uintptr_t kLastDefaultStream = 2;  // CU_STREAM_PER_THREAD.
  const std::vector<Device*>& gpus = survey_gpus().gpus;
  if (gpus.size() > 1 &&
      reinterpret_cast<std::uintptr_t>(stream.native_handle()) > kLastDefaultStream)
    return *gpus.at(gpu_ordinal_of_stream(gpus[0]->backend(), stream.native_handle()));
  return preferred != nullptr ? *preferred : Device::open("cuda");
}

}  // namespace vramp::detail
