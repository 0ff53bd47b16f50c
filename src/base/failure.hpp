#pragma once

#include <exception>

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

}  // namespace vramp::detail
