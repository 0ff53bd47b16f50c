#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "device/mappings.hpp"
#include "program/obstacle.hpp"
#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

// This folder holds what vramp knows about an unmodified program. The hooks fill its tables, and a
// suspension asks the questions below. Thread-safe.

namespace vramp::detail {

/// What the program was seen to use that would not survive a suspension; null if nothing. One that
/// does not even allow keeping the context comes first.
const Obstacle* obstacle_to_suspension();

/// Whether the CPU can touch some of its virtual memory. A thread that does so while a suspension
/// replaces the memory would fault, or lose its write.
bool has_host_memory_open_to_cpu();

/// The kinds of memory that the program was seen to take straight from the driver.
std::vector<std::string> unmanaged_kinds_of_memory();

/// vramp's mappings, and those of the program's own that can be parked.
std::vector<Mapping> parkable_mappings();

/// As mapped_bytes(), with the program's own virtual memory, mapped or not, but without shares.
std::map<Device*, HeldBytes> unshared_bytes();

/// The shares on GPUs. Each counts as its owner's own, and as shared for the other members.
std::map<Device*, HeldBytes> bytes_of_shares();

/// The sum of those two.
std::map<Device*, HeldBytes> held_bytes();

/// Waits for the program's frees, and gives back their memory and what its pools hold free. It does
/// nothing while a graph is being captured. Returns whether there was any.
bool release_freed_memory();

/// The GPUs on which the process may have a context.
std::vector<Device*> gpus_in_use();

/// Waits for the work in all of the process's contexts, and starts none. The gate must be closed.
void await_all_gpu_work(const Deadline& deadline);

/// Notes what queries are to be told while the process sleeps. `memory_of` gives the figures for a
/// GPU that has a context. The gate must be closed.
void prepare_answers(const std::function<MemoryInfo(Device&)>& memory_of);

}  // namespace vramp::detail
