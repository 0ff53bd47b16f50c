#pragma once

#include "device/stream_pause.hpp"

namespace vramp::detail {

void pause_cuda_stream(Device& gpu, void* stream, const ServePause& serve);

}  // namespace vramp::detail
