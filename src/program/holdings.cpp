#include "program/holdings.hpp"

#include "program/program.hpp"
#include "program/virtual_memory.hpp"

namespace vramp::detail {

void note_obstacle_at(std::uint64_t address, const char* what, CUcontext owner) {
  const HeldObstacle obstacle{what, owner};
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.obstacles.emplace(address, obstacle);
}

void note_charge_at(std::uint64_t address, CapCharge charge, CUcontext owner) {
  if (!charge) return;
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.charges[address] = {std::move(charge), owner};
}

void forget_holdings_in(CUcontext context) {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  const auto is_in_it = [&](const auto& entry) { return entry.second.context == context; };
  std::erase_if(held.obstacles, is_in_it);
  std::erase_if(held.charges, is_in_it);
}

void forget_obstacles_at(std::uint64_t address) {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.obstacles.erase(address);
}

void note_lasting_obstacle(const char* what) {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.lasting_obstacle = what;
}

void note_unmanaged_memory(const char* kind) {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.unmanaged.insert(kind);
}

std::optional<std::string> obstacle_to_suspension() {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  const char* found =
      held.obstacles.empty() ? held.lasting_obstacle : held.obstacles.begin()->second.what;
  if (found == nullptr) found = obstacle_among_mappings();
  return found != nullptr ? std::optional<std::string>(found) : std::nullopt;
}

std::vector<std::string> unmanaged_kinds_of_memory() {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  std::vector<std::string> kinds(held.unmanaged.begin(), held.unmanaged.end());
  if (has_mappings_for_the_driver())
    kinds.emplace_back("virtual memory that is not mapped exactly once, for one GPU");
  return kinds;
}

}  // namespace vramp::detail
