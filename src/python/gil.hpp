#pragma once

#include <nanobind/nanobind.h>

#include "vramp/deadline.hpp"

namespace vramp::python {

/// Releases the GIL until destruction. Unlike nanobind's, it is safe in a daemon thread that
/// outlasts the interpreter.
class GilReleased {
 public:
  GilReleased() : thread_(PyEval_SaveThread()) {}
  GilReleased(const GilReleased&) = delete;
  GilReleased& operator=(const GilReleased&) = delete;
  ~GilReleased() { retake(); }

  /// Ends a wait on this thread when a Python signal handler raises, leaving that exception set.
  [[nodiscard]] Deadline until_signal_raises() const;

 private:
  void retake() const noexcept;

  PyThreadState* thread_;
};

/// Holds the GIL until destruction, on any thread, and is as safe.
class GilHeld {
 public:
  GilHeld() noexcept;
  GilHeld(const GilHeld&) = delete;
  GilHeld& operator=(const GilHeld&) = delete;
  ~GilHeld() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_{};
};

/// Runs `work(deadline)` without the GIL. Ctrl-C ends it with KeyboardInterrupt.
template <class Work>
auto without_gil(Work work) {
  const GilReleased released;
  return work(released.until_signal_raises());
}

}  // namespace vramp::python
