#pragma once

#include "base/text.hpp"
#include "suspend/process_handle.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

/// Returns `step(pid)`, a call of the driver, which knows processes only by number and talks to a
/// thread inside them.
template <class Step>
auto reach(const ProcessHandle& process, Step step) {
  process.require_alive();
  if (process.stopped()) {
    throw Error(Errc::refused, std::to_string(process.pid()),
                text("process {} is stopped, so the driver cannot reach it", process.pid()),
                text("Let it continue: `kill -CONT {}`.", process.pid()));
  }
  process.require_spare_descriptors(4);
  try {
    return step(process.pid());
  } catch (const Error&) {
    process.require_alive();
    throw;
  }
}

}  // namespace vramp::detail
