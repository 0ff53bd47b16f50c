#pragma once

#include "device/cuda/driver.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// Call it only once the driver has started.
const Driver& started_driver();

/// Null if the calling thread has none.
CUcontext current_context();

/// The GPU of that context, of whatever kind; null if it has none, or it has been reset.
Device* gpu_of_current_context();

/// The GPU whose primary context is current; null if none is.
Device* gpu_of_current_primary_context();

// The program's own contexts are those that are not primary.

void add_own_context(CUcontext context);

/// Returns whether it was one.
bool remove_own_context(CUcontext context);
bool has_own_contexts();

}  // namespace vramp::detail
