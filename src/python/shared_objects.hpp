#pragma once

#include <nanobind/nanobind.h>

namespace vramp::python {

/// Shared buffers, events and barriers.
void bind_sharing(nanobind::module_& module);
void bind_channels(nanobind::module_& module);

}  // namespace vramp::python
