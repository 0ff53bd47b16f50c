#pragma once

#include "device/cuda/driver.hpp"

// The peer access that the program has enabled between its contexts. It is turned off for a
// checkpoint, and on again afterwards. Thread-safe.

namespace vramp::detail {

/// `user` is the context that gets to reach the memory of `owner`.
void note_peer_access(CUcontext user, CUcontext owner, bool is_enabled);
void forget_peer_access_of(CUcontext context);

/// These two are for a suspension, with the gate closed. Each leaves out what is so already.
void suspend_peer_access();
void resume_peer_access();

}  // namespace vramp::detail
