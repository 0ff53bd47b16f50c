#pragma once

#include <map>
#include <set>
#include <string>

#include "base/mutex.hpp"
#include "device/cuda/driver.hpp"
#include "device/memory_cap.hpp"
#include "program/obstacle.hpp"

// What the program holds that would not survive a suspension, or that only the driver can move.

namespace vramp::detail {

struct HeldObstacle {
  const Obstacle* what = nullptr;
  CUcontext context = nullptr;  // Null for what outlasts a context, as a pool does.
};

struct HeldCharge {
  CapCharge charge;
  CUcontext context = nullptr;  // As for an obstacle.
};

struct Holdings {
  Mutex mutex;
  std::set<const Obstacle*> lasting_obstacles GUARDED_BY(mutex);
  std::multimap<std::uint64_t, HeldObstacle> obstacles GUARDED_BY(mutex);  // By address or handle.
  std::map<std::uint64_t, HeldCharge> charges GUARDED_BY(mutex);           // Likewise.
  std::set<std::string> unmanaged GUARDED_BY(mutex);
};

/// An obstacle lasts until the memory at that address goes, or the context that owns it.
void note_obstacle_at(std::uint64_t address, const Obstacle& what, CUcontext owner);
void forget_obstacles_at(std::uint64_t address);
void note_lasting_obstacle(const Obstacle& what);
void note_unmanaged_memory(const char* kind);

/// For what the driver has allocated. The charge lasts as long as an obstacle would.
void note_charge_at(std::uint64_t address, CapCharge charge, CUcontext owner);

void forget_holdings_in(CUcontext context);

}  // namespace vramp::detail
