#pragma once

#include <exception>
#include <string>
#include <string_view>

#include "vramp/error.hpp"

namespace vramp::detail {

/// Runs `step`, and returns what it threw, if anything.
template <class Step>
std::exception_ptr failure_of(Step step) noexcept {
  try {
    step();
    return nullptr;
  } catch (...) {
    return std::current_exception();
  }
}

/// The failure's message without its advice and its full stop, for use inside another sentence.
inline std::string cause_of(const std::exception& failure) {
  std::string cause = failure.what();
  cause = cause.substr(0, cause.find('\n'));
  if (cause.ends_with('.')) cause.pop_back();
  return cause;
}

/// Returns `step()`. An Error that it throws gets "`context`: " in front.
template <class Step>
auto while_trying(std::string_view context, Step step) {
  try {
    return step();
  } catch (Error& error) {
    error.add_context(context);
    throw;
  }
}

}  // namespace vramp::detail
