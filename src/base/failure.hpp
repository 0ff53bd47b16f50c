#pragma once

#include <exception>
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
