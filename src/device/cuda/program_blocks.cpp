#include "device/cuda/program_blocks.hpp"

#include <map>

#include "base/mutex.hpp"

namespace vramp::detail {
namespace {

struct BlockTable {
  Mutex mutex;
  std::map<CUdeviceptr, ProgramBlock> by_start GUARDED_BY(mutex);
  std::uint64_t last_id GUARDED_BY(mutex) = std::uint64_t{1} << 48U;  // The driver counts from 1.
};

}  // namespace

void add_program_block(ProgramBlock block) {
  auto& table = process_local<BlockTable>();
  const MutexLock lock(table.mutex);
  block.id = ++table.last_id;
  table.by_start.insert_or_assign(block.start(), block);
}

std::optional<ProgramBlock> program_block_around(CUdeviceptr address) {
  auto& table = process_local<BlockTable>();
  const MutexLock lock(table.mutex);
  const auto after = table.by_start.upper_bound(address);
  if (after == table.by_start.begin()) return std::nullopt;
  const auto& [start, block] = *std::prev(after);
  return address - start < block.bytes.size() ? std::optional(block) : std::nullopt;
}

bool remove_program_block(CUdeviceptr start) {
  auto& table = process_local<BlockTable>();
  const MutexLock lock(table.mutex);
  return table.by_start.erase(start) > 0;
}

std::vector<ProgramBlock> remove_program_blocks_in(CUcontext context) {
  auto& table = process_local<BlockTable>();
  const MutexLock lock(table.mutex);
  std::vector<ProgramBlock> removed;
  for (const auto& [start, block] : table.by_start) {
    if (block.context == context) removed.push_back(block);
  }
  for (const ProgramBlock& block : removed) table.by_start.erase(block.start());
  return removed;
}

void set_syncs_memops(CUdeviceptr start, bool value) {
  auto& table = process_local<BlockTable>();
  const MutexLock lock(table.mutex);
  if (const auto found = table.by_start.find(start); found != table.by_start.end())
    found->second.syncs_memops = value;
}

}  // namespace vramp::detail
