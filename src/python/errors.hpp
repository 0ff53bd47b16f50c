#pragma once

#include <nanobind/nanobind.h>

#include "vramp/deadline.hpp"
#include "vramp/error.hpp"

namespace vramp::python {

/// Makes each vramp::Error arrive as its class in vramp._errors.
void register_errors();

/// Ends a wait when a Python signal handler raises, leaving that exception set.
Deadline until_signal_raises();

/// Runs `work(deadline)` without the GIL. Ctrl-C ends it with KeyboardInterrupt.
template <class Work>
auto without_gil(Work work) {
  const nanobind::gil_scoped_release released;
  return work(until_signal_raises());
}

}  // namespace vramp::python
