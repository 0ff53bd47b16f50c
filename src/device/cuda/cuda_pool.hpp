#pragma once

#include "device/backend.hpp"
#include "device/cuda/driver.hpp"
#include "device/plain_driver_pool.hpp"

namespace vramp::detail {

/// A pool of its own, so that the settings of the device's default pool stay the program's.
std::unique_ptr<BackendPool> make_cuda_pool(Context& context, CUmemLocation location,
                                            std::uint64_t release_threshold);

std::unique_ptr<PlainDriverPool> make_plain_pool(Context& context, CUmemLocation location);

}  // namespace vramp::detail
