#pragma once

#include "device/halt.hpp"

namespace vramp::detail {

void halt_cuda_stream(Device& gpu, void* stream, const ServeHalt& serve);

}  // namespace vramp::detail
