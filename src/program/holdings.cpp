#include "program/holdings.hpp"

#include <algorithm>

#include "program/program.hpp"
#include "program/virtual_memory.hpp"

namespace vramp::detail {

void note_obstacle_at(std::uint64_t address, const Obstacle& what, CUcontext owner) {
  const HeldObstacle obstacle{&what, owner};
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

void note_lasting_obstacle(const Obstacle& what) {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.lasting_obstacles.insert(&what);
}

void note_unmanaged_memory(const char* kind) {
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  held.unmanaged.insert(kind);
}

const Obstacle* obstacle_to_suspension() {
  std::set<const Obstacle*> all = obstacles_among_mappings();
  auto& held = process_local<Holdings>();
  const MutexLock lock(held.mutex);
  all.insert(held.lasting_obstacles.begin(), held.lasting_obstacles.end());
  for (const auto& [address, obstacle] : held.obstacles) all.insert(obstacle.what);
  const auto worst = std::ranges::min_element(all, {}, &Obstacle::allows_keep_context);
  return worst != all.end() ? *worst : nullptr;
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
