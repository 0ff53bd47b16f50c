#include "python/gil.hpp"

#include <unistd.h>

namespace vramp::python {
namespace {

template <class Take>
void take_or_park(Take take) noexcept {
  try {
    take();
  } catch (...) {
    // Python before 3.14 ends a thread that asks this late by unwinding it, which would abort in
    // the first noexcept frame. Later ones park it, as this does.
    for (;;) pause();
  }
}

}  // namespace

void GilReleased::retake() const noexcept {
  take_or_park([&] { PyEval_RestoreThread(thread_); });
}

GilHeld::GilHeld() noexcept {
  take_or_park([&] { state_ = PyGILState_Ensure(); });
}

Deadline GilReleased::until_signal_raises() const {
  // A busy Python thread holds the GIL for 5 ms at a time, so asking at every check would be slow.
  using Clock = Deadline::Clock;
  static constexpr std::chrono::milliseconds kPause(20);
  return Deadline().or_when([this, next = Clock::now() + kPause]() mutable {
    if (Clock::now() < next) return false;
    next = Clock::now() + kPause;
    retake();
    const bool raised = PyErr_CheckSignals() != 0;
    PyEval_SaveThread();
    return raised;
  });
}

}  // namespace vramp::python
