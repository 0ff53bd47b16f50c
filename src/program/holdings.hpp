#pragma once

#include <map>
#include <set>
#include <string>

#include "base/mutex.hpp"
#include "device/cuda/driver.hpp"
#include "device/memory_cap.hpp"

// What the program holds that would not survive a suspension, or that only the driver can move.

namespace vramp::detail {

inline constexpr const char* kLegacyHandle = "a legacy CUDA IPC handle";
inline constexpr const char* kImportedMemory = "memory that it imported from another process";
inline constexpr const char* kExportedMemory = "memory that it exported to another process";
inline constexpr const char* kLentMemory = "memory that it lent to another device or library";

struct HeldObstacle {
  const char* what = nullptr;
  CUcontext context = nullptr;  // Null for what outlasts a context, as a pool does.
};

struct HeldCharge {
  CapCharge charge;
  CUcontext context = nullptr;  // As for an obstacle.
};

struct Holdings {
  Mutex mutex;
  const char* lasting_obstacle GUARDED_BY(mutex) = nullptr;
  std::multimap<std::uint64_t, HeldObstacle> obstacles GUARDED_BY(mutex);  // By address or handle.
  std::map<std::uint64_t, HeldCharge> charges GUARDED_BY(mutex);           // Likewise.
  std::set<std::string> unmanaged GUARDED_BY(mutex);
};

/// An obstacle lasts until the memory at that address goes, or the context that owns it.
void note_obstacle_at(std::uint64_t address, const char* what, CUcontext owner);
void forget_obstacles_at(std::uint64_t address);
void note_lasting_obstacle(const char* what);
void note_unmanaged_memory(const char* kind);

/// For what the driver has allocated. The charge lasts as long as an obstacle would.
void note_charge_at(std::uint64_t address, CapCharge charge, CUcontext owner);

void forget_holdings_in(CUcontext context);

}  // namespace vramp::detail
