#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <span>
#include <string_view>

#include "device/cuda/driver.hpp"
#include "device/forwarding.hpp"
#include "device/interception.hpp"

namespace vramp::detail {

/// One of the program's calls, on its way to the driver.
struct DriverCall {
  std::array<Word, 6> registers;
  std::array<double, 2> floats;
  StackWords stack;
  AnyDriverFunction target;

  /// One of the first six; a structure that is passed by value does not count.
  template <class T = Word>
  [[nodiscard]] T argument(std::size_t position) const noexcept {
    T value;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer.
    std::memcpy(static_cast<void*>(&value), &registers[position], sizeof(T));
    return value;
  }

  /// What the driver has put where its first argument points.
  template <class T = Word>
  [[nodiscard]] T& result() const noexcept {
    return *argument<T*>(0);
  }

  [[nodiscard]] CUresult proceed() const {
    return static_cast<CUresult>(target(registers[0], registers[1], registers[2], registers[3],
                                        registers[4], registers[5], floats[0], floats[1], 0,
                                        stack));
  }
};

/// Runs under a pass of the gate, in place of every version of the function. It may throw.
struct Hook {
  std::string_view name;                         ///< Without _v2 or _ptsz.
  CUresult (*run)(const DriverCall&) = nullptr;  ///< Null for a query that needs none.

  /// Whether the version from before CUDA 3.2, with its 32-bit addresses, is to be left alone.
  bool wide_only = false;

  /// Makes it a query, which is no sign of activity. While the process sleeps it is called instead,
  /// without a pass; if it gives nothing, the process is woken.
  std::optional<CUresult> (*answer)(const DriverCall&) = nullptr;
};

inline std::optional<CUresult> never_answered(const DriverCall& /*call*/) { return std::nullopt; }

// Each file of hooks has a table.
std::span<const Hook> capture_hooks();
std::span<const Hook> context_hooks();
std::span<const Hook> memory_hooks();
std::span<const Hook> mapping_hooks();
std::span<const Hook> pool_hooks();
std::span<const Hook> query_hooks();
std::span<const Hook> sharing_hooks();

bool is_intercepting() noexcept;
const InterceptionClient& interception_client();

/// For hooks, which run once the driver has started.
const Driver& started_driver();

// What the files of hooks ask of each other.

/// The GPU whose primary context is current; null if none is.
Device* gpu_of_current_primary_context();

bool has_own_contexts();

/// After a call that may have changed it.
void note_current_context();

/// False unless the block is from a pool that vramp stands in for. Without a stream it waits.
bool free_pooled(Word address, std::optional<void*> stream);

/// Calls `step` unless a graph is being captured, and lets no capture begin meanwhile.
bool outside_captures(const std::function<void()>& step);

/// For memory that the driver makes for the program.
CUresult with_admission(CUdevice device, std::size_t bytes,
                        const std::function<CUresult()>& allocate);

void free_program_memory_on(CUdevice device);
void let_peer_reach(CUdevice owner, CUdevice peer);

/// Runs a call that ends the object in its first argument, which may have been an obstacle.
CUresult end_object(const DriverCall& call);

inline constexpr const char* kImportedMemory = "memory that it imported from another process";
inline constexpr const char* kExportedMemory = "memory that it exported to another process";
inline constexpr const char* kLentMemory = "memory that it lent to another device or library";

/// Null if there is none.
const char* obstacle_among_mappings();
bool has_mappings_for_the_driver();

void forget_obstacles_at(Word address);
void note_lasting_obstacle(const char* what);
void note_unmanaged_memory(const char* kind);

}  // namespace vramp::detail
