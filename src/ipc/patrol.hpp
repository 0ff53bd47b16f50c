#pragma once

#include <functional>

// One thread that looks every 50 ms for what no call would report, such as a peer's death. A round
// must not call the driver or wait, since streams depend on it.

namespace vramp::detail {

/// `round` runs until it returns false, or end_round(key).
void begin_round(const void* key, std::function<bool()> round);

/// On return it is not running.
void end_round(const void* key) noexcept;

}  // namespace vramp::detail
