#pragma once

#include <nanobind/nanobind.h>

namespace vramp::python {

/// Streams, the manager, reservations and the current resource.
void bind_memory(nanobind::module_& module);

void bind_installation(nanobind::module_& module);

/// What torch.cuda.MemPool calls.
void bind_torch_allocator(nanobind::module_& module);

}  // namespace vramp::python
