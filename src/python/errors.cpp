#include "python/errors.hpp"

#include <nanobind/stl/string.h>

namespace nb = nanobind;

namespace vramp::python {
namespace {

nb::object to_python(const Error& error) {
  const nb::object errors = nb::module_::import_("vramp._errors");
  if (const auto* memory = dynamic_cast<const OutOfMemory*>(&error)) {
    return errors.attr("OutOfMemoryError")(error.what(), memory->needed(), memory->available());
  }
  if (error.code() == Errc::not_found) return errors.attr("NotFoundError")(error.what());
  if (error.code() == Errc::invalid_file) return errors.attr("InvalidFileError")(error.what());
  return errors.attr("Error")(error.what());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;  // A signal handler's exception ended the wait.
    const nb::object raised = to_python(error);
    PyErr_SetObject(raised.type().ptr(), raised.ptr());
  }
}

}  // namespace

void register_errors() { nb::register_exception_translator(translate); }

Deadline until_signal_raises() {
  // A busy Python thread holds the GIL for 5 ms at a time, so asking at every check would be slow.
  using Clock = Deadline::Clock;
  return Deadline().or_when([next = Clock::now() + std::chrono::milliseconds(20)]() mutable {
    if (Clock::now() < next) return false;
    next = Clock::now() + std::chrono::milliseconds(20);
    const nb::gil_scoped_acquire held;
    return PyErr_CheckSignals() != 0;
  });
}

}  // namespace vramp::python
