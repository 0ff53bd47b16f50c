#pragma once

#include <optional>
#include <span>
#include <vector>

#include "device/cuda/driver.hpp"
#include "vramp/device.hpp"

// The table of the blocks that vramp has given an unmodified program in the driver's place. The
// driver knows only the virtual memory around them, so the hooks answer from here. Thread-safe.

namespace vramp::detail {

/// A block's region consists of pieces of this size, but for the last. A process that is evicted
/// gives its memory to the next piece by piece.
inline constexpr std::size_t kProgramPieceBytes = std::size_t{1} << 30U;

struct ProgramBlock {
  enum class Kind {
    plain,     ///< From cuMemAlloc.
    pooled,    ///< From cuMemAllocAsync.
    imported,  ///< From cuIpcOpenMemHandle.
  };

  Kind kind = Kind::plain;
  Device* gpu = nullptr;
  std::span<std::byte> bytes;
  std::span<std::byte> region{};  ///< The mapped memory around it, unless it is pooled.
  CUcontext context = nullptr;    ///< A pooled block has none, and has `pool` instead.
  CUmemoryPool pool = nullptr;
  std::uint64_t id = 0;  ///< No other block of this process ever has it, nor does the driver's.
  bool syncs_memops = false;

  [[nodiscard]] CUdeviceptr start() const noexcept { return device_pointer(bytes.data()); }
};

/// Gives it its id.
void add_program_block(ProgramBlock block);

std::optional<ProgramBlock> program_block_around(CUdeviceptr address);

/// Removes the block that starts there. False if there is none, as when two threads free it.
bool remove_program_block(CUdeviceptr start);
std::vector<ProgramBlock> remove_program_blocks_in(CUcontext context);

void set_syncs_memops(CUdeviceptr start, bool value);

}  // namespace vramp::detail
