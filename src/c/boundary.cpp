#include "c/boundary.hpp"

#include <algorithm>
#include <array>
#include <cerrno>

#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::c {
namespace {

static_assert(VRAMP_INVALID_ARGUMENT == static_cast<int>(Errc::invalid_argument) &&
              VRAMP_REFUSED == static_cast<int>(Errc::refused));

// Not a std::string, which exit() would destroy before the program's own handlers run.
thread_local std::array<char, 1024> last_error{};

thread_local std::int64_t threads_timeout_ms = -1;

void keep(std::string_view message) noexcept {
  std::size_t count = std::min(message.size(), last_error.size() - 1);
  while (count < message.size() && (static_cast<unsigned char>(message[count]) & 0xC0U) == 0x80U)
    --count;  // A whole character.
  last_error[message.copy(last_error.data(), count)] = '\0';
}

}  // namespace

vramp_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    keep(error.what());
    if (error.code().category() == error_category())
      return static_cast<vramp_status>(error.code().value());
    errno = error.code().category() == std::generic_category() ? error.code().value() : EIO;
  } catch (const std::bad_alloc&) {
    keep("out of host memory.");
    errno = ENOMEM;
  } catch (const std::exception& error) {
    keep(error.what());
    errno = EIO;
  } catch (...) {
    keep("an unknown exception was thrown.");
    errno = EIO;
  }
  return VRAMP_SYSTEM_ERROR;
}

Deadline deadline_of_this_call() {
  constexpr std::int64_t kLongest = INT64_MAX / 1'000'000;
  return threads_timeout_ms < 0
             ? Deadline()
             : Deadline::after(std::chrono::milliseconds(std::min(threads_timeout_ms, kLongest)));
}

void refuse_null(const char* name) {
  throw Error(Errc::invalid_argument, name, detail::text("`{}` is NULL", name));
}

void require_freed(std::error_code code, const void* address) {
  if (code) throw Error(code, "", detail::text("cannot free {}: {}", address, code.message()));
}

}  // namespace vramp::c

void vramp_set_timeout(int64_t milliseconds) { vramp::c::threads_timeout_ms = milliseconds; }
const char* vramp_last_error() { return vramp::c::last_error.data(); }
