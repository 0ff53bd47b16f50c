#include "python/errors.hpp"

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>

#include "base/system_error.hpp"
#include "vramp/error.hpp"
#include "vramp/op_error.hpp"

namespace nb = nanobind;

namespace vramp::python {
namespace {

nb::object code_name(std::error_code code) {
  if (code.category() == error_category())
    return nb::cast(to_string(static_cast<Errc>(code.value())));
  if (code.category() == op_error_category())
    return nb::cast(to_string(static_cast<OpError>(code.value())));
  return nb::module_::import_("errno").attr("errorcode").attr("get")(code.value(), "unknown");
}

nb::object to_python(const Error& error) {
  const nb::object errors = nb::module_::import_("vramp._base.errors");
  if (const auto* memory = dynamic_cast<const OutOfMemory*>(&error)) {
    return errors.attr("OutOfMemoryError")(error.what(), memory->needed(), memory->available(),
                                           to_string(memory->limit()));
  }
  for (const auto& [code, name] : {std::pair{Errc::not_found, "NotFoundError"},
                                   {Errc::invalid_file, "InvalidFileError"},
                                   {Errc::timed_out, "TimedOutError"},
                                   {Errc::peer_died, "PeerDiedError"},
                                   {Errc::peer_closed, "PeerClosedError"}}) {
    if (error.code() == code) return errors.attr(name)(error.what());
  }
  return errors.attr("Error")(error.what());
}

void raise_in_python(const Error& error) {
  const nb::object raised = to_python(error);
  raised.attr("code") = code_name(error.code());
  if (error.code().category() == op_error_category() &&
      to_string(static_cast<OpError>(error.code().value())) != "unknown")
    raised.attr("op_error") =
        nb::module_::import_("vramp._base.op_error").attr("OpError")(error.code().value());
  raised.attr("subject") = nb::module_::import_("os").attr("fsdecode")(
      nb::bytes(error.subject().data(), error.subject().size()));
  PyErr_SetObject(raised.type().ptr(), raised.ptr());
}

void translate(const std::exception_ptr& thrown, void* /*payload*/) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    if (PyErr_Occurred() != nullptr) return;  // A signal handler's exception ended the wait.
    try {
      raise_in_python(error);
    } catch (nb::python_error& sooner) {
      sooner.restore();  // Such as the KeyboardInterrupt that a callback has passed on.
    }
  } catch (const std::bad_alloc&) {
    PyErr_SetString(PyExc_MemoryError, detail::out_of_host_memory().what());
  }
}

}  // namespace

void register_errors() { nb::register_exception_translator(translate); }

}  // namespace vramp::python
