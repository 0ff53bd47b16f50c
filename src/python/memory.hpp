#pragma once

#include <nanobind/nanobind.h>

#include "vramp/stream.hpp"

namespace vramp::python {

/// `stream` is None, a Stream, or a native handle.
StreamView view_of(nanobind::handle stream);

/// Streams, the manager, reservations and the current resource.
void bind_memory(nanobind::module_& module);

void bind_installation(nanobind::module_& module);

/// What torch.cuda.MemPool calls.
void bind_torch_allocator(nanobind::module_& module);

}  // namespace vramp::python
