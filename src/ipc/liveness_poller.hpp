#pragma once

#include <functional>

// One thread that looks every 50 ms for what no call would report, such as a peer's death. A poll
// must not call the driver or wait, since streams depend on it.

namespace vramp::detail {

/// `poll` runs until it returns false, or end_polling(key).
void begin_polling(const void* key, std::function<bool()> poll);

/// On return it is not running.
void end_polling(const void* key) noexcept;

}  // namespace vramp::detail
