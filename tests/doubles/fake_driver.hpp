#pragma once

#include <cstddef>

// A stand-in for libcuda.so.1 that needs no GPU; LD_LIBRARY_PATH selects it. It has
// FAKE_CUDA_GPUS GPUs (two by default, four at most) of FAKE_CUDA_MEMORY_MIB each (1024 by default,
// counted per process), and obeys CUDA_VISIBLE_DEVICES. With FAKE_CUDA_MISMATCHED it does not
// start, as after an update without a reboot. FAKE_CUDA_VERSION replaces its 13000, and with
// FAKE_CUDA_NO_KERNELS it loads no module. Its GPUs can be peers only with FAKE_CUDA_PEERS. It also
// has NVML's functions; see fake_processes.cpp.
//
// It is stricter than the real driver wherever that exposes a bug: the CPU cannot touch device
// addresses, queued work runs only when something waits for it, and breaking a rule, which the real
// driver may punish only now and then, aborts with the rule's name.

extern "C" {

/// Makes the `nth` call from now fail, counting from 1; 0 makes none fail. Calls that only release
/// something are not counted.
void fake_cuda_fail_call(int nth);

/// Whether that call has been reached.
bool fake_cuda_failure_was_injected();

/// Reservations, handles, mappings, pinned ranges, streams, events, pools and user objects.
std::size_t fake_cuda_live_objects();

/// How many calls there have been.
std::size_t fake_cuda_calls();
}
