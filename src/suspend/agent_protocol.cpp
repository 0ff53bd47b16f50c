#include "suspend/agent_protocol.hpp"

#include <cerrno>

#include "vramp/error.hpp"

namespace vramp::detail {

SentError SentError::of(const std::exception_ptr& failure) {
  try {
    if (failure) std::rethrow_exception(failure);
    return {};
  } catch (const OutOfMemory& error) {
    return {error.code().value(), error.subject(), error.what(), error.needed(), error.available()};
  } catch (const Error& error) {
    const int sign = error.code().category() == error_category() ? 1 : -1;
    return {sign * error.code().value(), error.subject(), error.what()};
  } catch (const std::bad_alloc&) {
    return {-ENOMEM, "host", "it is out of host memory."};
  } catch (const std::exception& error) {
    return {-EIO, "", error.what()};
  }
}

void SentError::rethrow() const {
  if (code == 0) return;
  const std::size_t newline = message.find('\n');
  std::string cause = message.substr(0, newline);
  if (cause.ends_with('.')) cause.pop_back();
  const std::string advice = newline == std::string::npos ? "" : message.substr(newline + 1);
  if (code < 0) throw Error({-code, std::generic_category()}, subject, cause, advice);
  if (static_cast<Errc>(code) == Errc::out_of_memory)
    throw OutOfMemory(subject, needed, available, Limit::device, cause, advice);
  throw Error(static_cast<Errc>(code), subject, cause, advice);
}

}  // namespace vramp::detail
