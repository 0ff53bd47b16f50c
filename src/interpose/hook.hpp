#pragma once

#include <array>
#include <cstring>
#include <functional>
#include <span>
#include <string_view>

#include "device/cuda/driver.hpp"
#include "device/cuda/program_blocks.hpp"
#include "interpose/forwarding.hpp"
#include "program/contexts.hpp"
#include "program/holdings.hpp"
#include "program/program.hpp"

namespace vramp::detail {

/// One of the program's calls, on its way to the driver.
struct DriverCall {
  std::array<Word, 6> registers;
  std::array<double, 2> floats;
  StackWords stack;
  AnyDriverFunction target;
  bool has_stream_per_thread;  ///< It is the _ptsz or _ptds form of the function.

  /// One of the first six; a structure that is passed by value does not count.
  template <class T = Word>
  [[nodiscard]] T argument(std::size_t position) const noexcept {
    T value;
    // NOLINTNEXTLINE(bugprone-sizeof-expression): T may be a pointer.
    std::memcpy(static_cast<void*>(&value), &registers[position], sizeof(T));
    return value;
  }

  /// An argument that is a structure of more than 16 bytes, if the call has only one.
  template <class T>
  [[nodiscard]] T on_stack() const noexcept {
    static_assert(sizeof(T) <= sizeof stack);
    T value;
    std::memcpy(&value, &stack, sizeof value);
    return value;
  }

  /// What a null stream means to this call.
  [[nodiscard]] CUstream default_stream() const noexcept {
    return has_stream_per_thread ? CU_STREAM_PER_THREAD : nullptr;
  }

  /// An argument that is a stream, as vramp's own calls have to name it.
  [[nodiscard]] CUstream stream(std::size_t position) const noexcept {
    return argument(position) != 0 ? argument<CUstream>(position) : default_stream();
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

/// Runs under a pass of the gate, in place of one version of a function. It may throw.
struct Hook {
  std::string_view symbol;                       ///< With its _v2, but without _ptsz or _ptds.
  CUresult (*run)(const DriverCall&) = nullptr;  ///< Null for a query that needs none.

  /// Makes it a query, which is no sign of activity. While the process sleeps it is called instead,
  /// without a pass; if it gives nothing, the process is woken.
  std::optional<CUresult> (*answer)(const DriverCall&) = nullptr;
};

inline std::optional<CUresult> never_answered(const DriverCall& /*call*/) { return std::nullopt; }

// Each file of hooks has a table.
std::span<const Hook> capture_hooks();
std::span<const Hook> context_hooks();
std::span<const Hook> copy_hooks();
std::span<const Hook> event_hooks();
std::span<const Hook> export_hooks();
std::span<const Hook> free_hooks();
std::span<const Hook> ipc_hooks();
std::span<const Hook> memory_hooks();
std::span<const Hook> mapping_hooks();
std::span<const Hook> pointer_hooks();
std::span<const Hook> pool_hooks();
std::span<const Hook> query_hooks();
std::span<const Hook> sharing_hooks();

/// What the program is to use in place of NVML's `function` of that name.
void* hooked_nvml_function(std::string_view name, void* function);

// What the files of hooks ask of each other.

/// Call it after a call that may have changed the thread's context.
void note_current_context();

/// Runs `allocate`, in which the driver makes memory for the program, once the cap and the account
/// have room. `allocate` keeps the charge for as long as the memory lasts.
CUresult with_admission(CUdevice device, std::size_t bytes,
                        const std::function<CUresult(CapCharge)>& allocate);

/// What an object ends with at the latest.
enum class Owner : std::uint8_t { context, process };

/// If the call succeeds, `object` is an obstacle until it ends. It is read after the call.
CUresult note_obstacle_after(const DriverCall& call, const Word& object, const Obstacle& kind,
                             Owner owner);

/// Runs a call that ends the object in its first argument, which may have been an obstacle.
CUresult end_object(const DriverCall& call);

void forget_handles_opened_in(CUcontext context);

}  // namespace vramp::detail
