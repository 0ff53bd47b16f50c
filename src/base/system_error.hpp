#pragma once

#include <cerrno>
#include <string>
#include <string_view>

#include "vramp/error.hpp"

namespace vramp::detail {

/// "cannot `action` '`subject`': No space left on device". Its advice names any resource limit
/// of the process that could be the cause.
Error system_error(int error_number, std::string_view action, const std::string& subject);

/// What a std::bad_alloc means to the user.
Error out_of_host_memory();

/// Repeats a system call for as long as signals interrupt it.
template <class Call>
auto retry_on_signal(Call call) {
  for (;;) {
    const auto result = call();
    if (result != -1 || errno != EINTR) return result;
  }
}

}  // namespace vramp::detail
