#pragma once

#include <variant>

#include "device/cuda/program_blocks.hpp"

// Legacy IPC handles for the blocks that vramp gives a program, which are virtual memory and so
// cannot have the driver's. vramp's handle names a socket of the exporter's, from which the
// importer gets a share for each piece of the block's region. Thread-safe.

namespace vramp::detail {

/// The same for as long as the block lives. It starts the thread that serves importers.
CUipcMemHandle handle_for(const ProgramBlock& plain);

/// False for one that the driver made.
bool is_vramps_handle(const CUipcMemHandle& handle);

/// Maps the block for `gpu`, or gives the driver's answer to a handle that cannot be opened. The
/// memory stays valid even if the exporter frees it or dies. The block is not in the table yet.
std::variant<ProgramBlock, CUresult> map_shared_block(const CUipcMemHandle& handle, Device& gpu);

/// Takes the block's region, which no queued work may still use.
void unmap_shared_block(Device& gpu, std::span<std::byte> region) noexcept;

}  // namespace vramp::detail
