#pragma once

#include "device/halt.hpp"

namespace vramp::detail {

std::unique_ptr<Halt> halt_cuda_stream(Device& gpu, void* stream);

}  // namespace vramp::detail
