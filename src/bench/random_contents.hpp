#pragma once

#include <span>

#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// Each block gets bytes of its own, by its position in the list. Sizes are multiples of 2 MiB.
void write_random_contents(Device& device, std::span<const std::span<std::byte>> blocks,
                           const Deadline& deadline);

/// Throws Error (device_failure) unless every one of those bytes is there.
void verify_random_contents(Device& device, std::span<const std::span<std::byte>> blocks,
                            const Deadline& deadline);

}  // namespace vramp::detail
