#pragma once

#include <memory>

#include "device/backend.hpp"
#include "device/cuda/driver.hpp"

namespace vramp::detail {

std::unique_ptr<BackendStream> make_cuda_stream(Context& context);
std::unique_ptr<BackendEvent> make_cuda_event(Context& context);

}  // namespace vramp::detail
