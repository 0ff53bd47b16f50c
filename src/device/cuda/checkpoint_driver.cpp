#include "device/checkpoint_driver.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <vector>

#include "base/text.hpp"
#include "device/cuda/driver.hpp"
#include "device/discovery.hpp"
#include "device/gpu_usage.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

// Headers before CUDA 13 lack these calls or their arguments, so the layouts are spelled out.
struct LockArguments {
  unsigned timeout_ms = 0;
  std::array<unsigned, 15> reserved{};
};

struct RestoreArguments {
  std::array<CUuuid, 2>* moves = nullptr;
  unsigned count = 0;
  std::array<unsigned, 13> reserved{};
};

using NoArguments = std::array<std::uint64_t, 8>;

constexpr int kMovesVersion = 13000;  // Driver 580.

/// It does not start the driver, which the calls do not need.
void require_driver(int version, std::string_view need) {
  const auto get_version = reinterpret_cast<CUresult (*)(int*)>(own_lookup("cuDriverGetVersion"));
  int found = 0;
  if (get_version == nullptr || get_version(&found) != CUDA_SUCCESS) {
    const NoGpu& absence = survey_gpus().absence;
    throw Error(Errc::no_device, "cuda", text("cannot reach CUDA processes: {}", absence.problem),
                absence.advice);
  }
  if (found >= version) return;
  throw Error(
      Errc::no_device, "cuda",
      text("NVIDIA's driver is too old: it is for CUDA {}, and {}", cuda_version_name(found), need),
      "Update it.");
}

template <class Argument>
CUresult call_on_process(const char* symbol, pid_t pid, Argument* argument) {
  require_driver(kCheckpointVersion, "suspending a process needs driver 570");
  const auto function = reinterpret_cast<CUresult (*)(int, void*)>(own_lookup(symbol));
  if (function == nullptr)
    throw Error(Errc::no_device, "cuda", text("NVIDIA's driver has no {}", symbol), "Update it.");
  return function(pid, argument);
}

void check_step(CUresult result, std::string_view action, pid_t pid) {
  if (result == CUDA_SUCCESS) return;
  const auto failure = [&](Errc code, std::string_view reason, std::string_view advice = {}) {
    return Error(code, std::to_string(pid),
                 text("the driver cannot {} process {}: {}", action, pid, reason), advice);
  };
  if (result == CUDA_ERROR_NOT_INITIALIZED) throw failure(Errc::refused, "it has not started CUDA");
  if (result == CUDA_ERROR_ILLEGAL_STATE)
    throw failure(Errc::refused, "it is not in the state for that");
  if (result == CUDA_ERROR_NOT_READY)
    throw failure(Errc::timed_out, "its queued work outlasted the timeout",
                  "Try again with a longer one.");
  if (result == CUDA_ERROR_NOT_SUPPORTED)
    throw failure(Errc::refused,
                  "it uses something unsupported, such as managed or imported memory, MIG or MPS");
  throw failure(Errc::device_failure, describe(result));
}

/// A restore needs persistence mode, or a caller that has started CUDA, as a process that restores
/// itself has. Starting it keeps the caller's forked children from using CUDA, so it is the last
/// resort.
void prepare_to_restore(pid_t pid) {
  if (pid == getpid() || gpus_are_persistent() || !survey_gpus().gpus.empty()) return;
  const NoGpu& absence = survey_gpus().absence;
  throw Error(Errc::no_device, std::to_string(pid),
              text("without persistence mode, restoring process {} needs CUDA here, and {}", pid,
                   absence.problem),
              text("It is still suspended, and nothing is lost. {}", absence.advice));
}

}  // namespace

std::optional<std::uint32_t> driver_process_state(pid_t pid) {
  std::uint32_t state = 0;
  const CUresult result = call_on_process("cuCheckpointProcessGetState", pid, &state);
  if (result == CUDA_ERROR_NOT_INITIALIZED) return std::nullopt;
  check_step(result, "examine", pid);
  return state;
}

pid_t driver_restore_thread(pid_t pid) {
  int thread = 0;
  check_step(call_on_process("cuCheckpointProcessGetRestoreThreadId", pid, &thread), "examine",
             pid);
  return thread;
}

void driver_lock(pid_t pid, std::optional<std::chrono::milliseconds> timeout) {
  // To the driver, 0 means for ever.
  const auto milliseconds = timeout ? std::clamp<std::int64_t>(timeout->count(), 1, UINT32_MAX) : 0;
  LockArguments arguments{.timeout_ms = static_cast<unsigned>(milliseconds)};
  check_step(call_on_process("cuCheckpointProcessLock", pid, &arguments), "lock", pid);
}

void driver_checkpoint(pid_t pid) {
  NoArguments arguments{};
  check_step(call_on_process("cuCheckpointProcessCheckpoint", pid, &arguments), "checkpoint", pid);
}

void driver_restore(pid_t pid, std::span<const std::pair<std::string, std::string>> moves) {
  std::vector<std::array<CUuuid, 2>> pairs;
  pairs.reserve(moves.size());
  for (const auto& [from, to] : moves)
    pairs.push_back(
        {std::bit_cast<CUuuid>(parse_uuid(from)), std::bit_cast<CUuuid>(parse_uuid(to))});
  RestoreArguments arguments;
  if (!pairs.empty()) {
    require_driver(kMovesVersion, "moving a process to another GPU needs driver 580");
    arguments = {.moves = pairs.data(), .count = static_cast<unsigned>(pairs.size())};
  }
  prepare_to_restore(pid);
  check_step(call_on_process("cuCheckpointProcessRestore", pid, &arguments), "restore", pid);
}

void driver_unlock(pid_t pid) {
  NoArguments arguments{};
  check_step(call_on_process("cuCheckpointProcessUnlock", pid, &arguments), "unlock", pid);
}

}  // namespace vramp::detail
