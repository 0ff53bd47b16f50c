#include "agent/visible_memory.hpp"

#include <fcntl.h>

#include <algorithm>

#include "agent/tenant.hpp"
#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/settings.hpp"
#include "device/gate.hpp"
#include "device/memory_cap.hpp"
#include "program/program.hpp"
#include "protocol/budget.hpp"
#include "protocol/room.hpp"

namespace vramp::detail {
namespace {

/// The most that the program was last told it could have on each GPU.
struct Ceilings {
  GpuBytes by_gpu;
};

std::optional<Headroom> ask_headroom(const std::string& uuid) {
  Tenant* const tenant = Tenant::of_this_process();
  const std::optional<TenantReport> report =
      tenant != nullptr ? tenant->report_for_question()
                        : TenantReport{.id = unpredictable_number() | 1U,
                                       .tree = RunSettings::from_environment().tree};
  return report ? ask_briefly<Headroom>(AskHeadroom{*report, uuid}) : std::nullopt;
}

/// The keeper's figures are rough by a neighbour's context, or by a piece while one moves. A
/// program may take a rise for a fault, so small ones are hidden.
std::int64_t steady_ceiling(const std::string& uuid, const Headroom& headroom) {
  return process_local<Guarded<Ceilings>>().with([&](Ceilings& ceilings) {
    std::int64_t& known = ceilings.by_gpu.try_emplace(uuid, headroom.ceiling).first->second;
    const std::int64_t rise = headroom.ceiling - known;
    const bool is_clear = rise < 0 || rise > std::min(static_cast<std::int64_t>(kGiB), known / 16);
    if (headroom.is_alone || (!headroom.is_moving && is_clear)) known = headroom.ceiling;
    return known;
  });
}

std::uint64_t within_cap(std::uint64_t bytes) {
  return std::min(bytes, memory_cap().limit().value_or(bytes));
}

/// A budget that cannot be read counts as none.
std::uint64_t within_stored_budget(const std::string& uuid, std::uint64_t bytes) {
  failure_of([&] {
    const Budget budget = Budget::read(KeeperDirectory::create(keeper_directory_setting()));
    if (budget.gpus.contains(uuid))
      bytes = std::min(bytes, static_cast<std::uint64_t>(budget.gpus.at(uuid)));
  });
  return bytes;
}

MemoryInfo memory_beside_neighbours(const std::string& uuid, MemoryInfo actual) {
  const auto headroom = ask_headroom(uuid);
  if (!headroom) return {actual.free, within_stored_budget(uuid, actual.total)};
  const bool has_budget = headroom->budget != kNever;
  const std::uint64_t total =
      has_budget ? std::min(actual.total, static_cast<std::uint64_t>(headroom->budget))
                 : actual.total;
  const auto free = static_cast<std::uint64_t>(
      std::max<std::int64_t>(0, steady_ceiling(uuid, *headroom) - headroom->used));
  if (!headroom->is_alone) return {free, total};
  return {has_budget ? std::min(free, actual.free) : actual.free, total};
}

}  // namespace

void open_memory_cap() {
  if (memory_cap().limit()) return;
  const RunSettings::Cap cap = RunSettings::from_environment().cap;
  if (cap.bytes == 0) return;
  const auto directory = KeeperDirectory::create(keeper_directory_setting());
  memory_cap().open(Descriptor::open(directory.caps_file(), O_RDWR | O_CREAT), cap.tree, cap.bytes);
}

std::uint64_t visible_total(const std::string& uuid, std::uint64_t actual) {
  return within_cap(within_stored_budget(uuid, actual));
}

MemoryInfo visible_memory(const std::string& uuid, MemoryInfo actual) {
  const MemoryInfo shared = memory_beside_neighbours(uuid, actual);
  const std::uint64_t total = within_cap(shared.total);
  return {std::min({shared.free, total, memory_cap().room_on(uuid)}), total};
}

void answer_queries_while_away() {
  prepare_answers([](Device& gpu) { return visible_memory(gpu.uuid(), gpu.memory()); });
  answer_queries_at_gate();
}

}  // namespace vramp::detail
