#pragma once

#include <nanobind/nanobind.h>

namespace vramp::python {

/// File, Batch, registration and save_file. They take addresses; the package keeps those alive.
void bind_files(nanobind::module_& module);

}  // namespace vramp::python
