#pragma once

#include <nanobind/nanobind.h>

#include "vramp/bundle.hpp"

namespace vramp::python {

void bind_tensor(nanobind::module_& module);

/// {name: Tensor}.
nanobind::dict to_dict(Bundle bundle);

}  // namespace vramp::python
