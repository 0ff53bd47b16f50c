#pragma once

#include <string>

#include "vramp/device.hpp"

// What a program under `vramp run` is told about a GPU's memory, by CUDA and by NVML alike. vramp's
// own code never asks here, since it needs the true figures. None of this calls the driver, which
// the process need not have started. Thread-safe.

namespace vramp::detail {

/// Opens memory_cap() if the process's tree has one. Throws Error if its file cannot be made.
void open_memory_cap();

/// The size of the GPU with that UUID, within the cap and the budget.
std::uint64_t visible_total(const std::string& uuid, std::uint64_t actual);

/// The free memory is what the program could get, with what evictions would free. It may wait some
/// seconds for the keeper.
MemoryInfo visible_memory(const std::string& uuid, MemoryInfo actual);

/// Notes the answers to queries, so that those need not wake the process. Its gate is closed.
void answer_queries_while_away();

}  // namespace vramp::detail
