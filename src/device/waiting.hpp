#pragma once

#include "device/backend.hpp"
#include "vramp/deadline.hpp"

// The driver's waits have no timeout; these do.

namespace vramp::detail {

void poll_until(const std::function<bool()>& done, std::string_view subject,
                const Deadline& deadline);

void await(const Device& device, Awaitable& work, const Deadline& deadline);

/// Backend::drain(), which throws Error (device_failure) if that fails.
void await_device(Device& device, const Deadline& deadline);

}  // namespace vramp::detail
