#pragma once

#include <nanobind/nanobind.h>

namespace vramp::python {

void bind_models(nanobind::module_& module);

}  // namespace vramp::python
