#pragma once

#include "device/cuda/program_blocks.hpp"

namespace vramp::detail {

/// Frees a block that has left the table, as cuMemFree would.
void free_after_all_work(const ProgramBlock& block);

/// Likewise as cuMemFreeAsync would, for a block that is not pooled. It finishes at a later call.
void free_after_stream(const ProgramBlock& block, CUstream stream);

/// Gives back the memory of the frees whose work has finished, without waiting for the others.
void collect_finished_frees();

}  // namespace vramp::detail
