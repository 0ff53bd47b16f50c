#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "vramp/installation.hpp"
#include "vramp/resource.hpp"

// Python objects that the library calls, from any thread and for as long as it likes.

namespace vramp::python {

/// `function(device, nbytes, live, reserved, limit, retries)`. What it raises goes to
/// sys.unraisablehook.
std::shared_ptr<const FailureCallback> to_failure_callback(nanobind::handle function);

/// Over a vramp._memory.resource.Bridge.
std::shared_ptr<Resource> to_resource(nanobind::handle bridge);

/// The bridge that to_resource() was given; None for any other resource.
nanobind::object bridge_of(const Resource& resource);

}  // namespace vramp::python
