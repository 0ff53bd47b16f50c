#pragma once

#include <string>

namespace vramp::detail {

/// Why a process has no GPU, and the fix.
struct NoGpu {
  std::string problem;
  std::string advice;
  bool is_fault = false;  ///< The machine has one, and its driver does not work.
};

}  // namespace vramp::detail
