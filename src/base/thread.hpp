#pragma once

#include <functional>
#include <thread>

namespace vramp::detail {

/// A thread that takes no signals, so the program's handlers run where it expects them.
/// `name` has at most 15 characters. `body` must not throw.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace vramp::detail
