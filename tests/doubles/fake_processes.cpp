// Checkpointing, and NVML. Several processes take part, so the state is in files, in the folder
// FAKE_CUDA_PROCESSES:
//
//   free     the free bytes of the first GPU, without what joined processes hold
//   PID      "state bytes trait", for each process that counts as having started CUDA
//   own-PID  "bytes trait" of a process that has joined, which replace those and a trait of none
//   steps    a line for each step that was taken
//   hold     a restore takes for as long as this exists
//   another-machine   the GPUs have other UUIDs while this exists
//   fault    "signal N": vramp's worker removes it and raises that at its Nth call from then on
//
// The traits are none, busy, managed, imported, unlisted and lost. A test writes PID for any
// process. With FAKE_CUDA_JOINS, one that starts a context writes its own, and its calls then wait
// while it is locked. With FAKE_CUDA_KILL_AFTER=N the caller is killed after its Nth step.
//
// NVML may not read the GPU whose index is FAKE_NVML_UNREADABLE. Persistence mode is on, unless
// FAKE_NVML_NOT_PERSISTENT is set.

#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <string>
#include <thread>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

constexpr std::uint64_t kContextBytes = std::uint64_t{8} << 20U;
constexpr std::uint64_t kProcessesGpuBytes = std::uint64_t{1} << 50U;

std::filesystem::path shared_file(const std::string& name) {
  const char* folder = std::getenv("FAKE_CUDA_PROCESSES");
  return std::filesystem::path(folder != nullptr ? folder : "/nonexistent") / name;
}

void replace_shared_file(const std::string& name, const std::string& content) {
  const auto draft = shared_file(".draft" + std::to_string(gettid()));
  std::ofstream(draft) << content;
  std::filesystem::rename(draft, shared_file(name));
}

struct Target {
  explicit Target(int pid, bool with_own = true) {
    std::ifstream(shared_file(std::to_string(pid))) >> state >> bytes >> trait;
    if (std::ifstream own(shared_file("own-" + std::to_string(pid))); own && with_own) {
      joined = true;
      own >> bytes;
      if (trait == "none") own >> trait;
    }
  }

  unsigned state = 0;
  std::uint64_t bytes = 0;
  std::string trait;
  bool joined = false;
};

/// Those that have memory on the GPU.
std::map<int, Target> targets_on_gpu() {
  std::map<int, Target> found;
  std::error_code none;
  for (const auto& entry : std::filesystem::directory_iterator(shared_file(""), none)) {
    const auto pid = static_cast<int>(std::strtol(entry.path().filename().c_str(), nullptr, 10));
    if (pid == 0 || kill(pid, 0) != 0) continue;
    if (const Target target(pid); target.state != CU_PROCESS_STATE_CHECKPOINTED)
      found.emplace(pid, target);
  }
  return found;
}

std::uint64_t written_free_bytes() {
  std::uint64_t bytes = 0;
  std::ifstream(shared_file("free")) >> bytes;
  return bytes;
}

std::uint64_t shared_free_bytes() {
  std::uint64_t bytes = written_free_bytes();
  for (const auto& [pid, target] : targets_on_gpu())
    bytes -= target.joined ? std::min(bytes, target.bytes) : 0;
  return bytes;
}

std::uint64_t free_by_nvml(const void* gpu) {
  return gpu == nullptr && std::getenv("FAKE_CUDA_PROCESSES") != nullptr ? shared_free_bytes()
                                                                         : kProcessesGpuBytes;
}

std::atomic<bool> has_joined{false};

bool is_persistent() { return std::getenv("FAKE_NVML_NOT_PERSISTENT") == nullptr; }

CUresult step(const std::string& name, int pid, CUprocessState from, CUprocessState to,
              const std::function<CUresult(Target&)>& body) {
  Target target(pid);
  if (target.trait.empty()) return CUDA_ERROR_NOT_INITIALIZED;
  if (target.state != from) return CUDA_ERROR_ILLEGAL_STATE;
  std::this_thread::sleep_for(std::chrono::milliseconds(10));  // Time for a rival to get between.
  const std::string written = target.joined ? Target(pid, false).trait : target.trait;
  const CUresult result = body(target);
  if (target.trait != "lost") target.trait = written;
  if (result == CUDA_SUCCESS) target.state = to;
  replace_shared_file(std::to_string(pid), std::to_string(target.state) + " " +
                                               std::to_string(target.bytes) + " " + target.trait);
  std::ofstream(shared_file("steps"), std::ios::app) << name << " " << pid << "\n";
  static int steps = 0;
  const char* last = std::getenv("FAKE_CUDA_KILL_AFTER");
  if (last != nullptr && ++steps == std::stoi(last)) raise(SIGKILL);
  return result;
}

}  // namespace

bool is_another_machine() { return access(shared_file("another-machine").c_str(), F_OK) == 0; }

void join_processes() {
  if (std::getenv("FAKE_CUDA_JOINS") == nullptr || has_joined.exchange(true)) return;
  publish_own_memory();
  replace_shared_file(std::to_string(getpid()), "0 0 none");
}

void wait_while_locked() {
  while (has_joined && Target(getpid()).state != CU_PROCESS_STATE_RUNNING)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

void meet_workers_fault() {
  static int calls = 0;
  if (std::string_view(program_invocation_short_name) != "vramp-keeper") return;
  int signal = 0;
  int nth = 0;
  std::ifstream(shared_file("fault")) >> signal >> nth;
  calls = nth > 0 ? calls + 1 : 0;
  if (nth == 0 || calls < nth) return;
  std::filesystem::remove(shared_file("fault"));
  raise(signal);
}

void publish_own_memory() {
  if (!has_joined) return;
  replace_shared_file("own-" + std::to_string(getpid()),
                      std::to_string(kContextBytes + state().used_by_gpu[0]) + " " +
                          (state().traits.empty() ? "none" : *state().traits.begin()));
}

std::size_t free_beside_others() { return has_joined ? shared_free_bytes() : SIZE_MAX; }

}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuCheckpointProcessGetState(int pid, CUprocessState* state) {
  const Target target(pid);
  std::memcpy(state, &target.state, sizeof *state);
  return target.trait.empty() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuCheckpointProcessGetRestoreThreadId(int pid, int* thread) {
  *thread = pid + 1;
  return Target(pid).trait.empty() ? CUDA_ERROR_NOT_INITIALIZED : CUDA_SUCCESS;
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs* arguments) {
  return step("lock", pid, CU_PROCESS_STATE_RUNNING, CU_PROCESS_STATE_LOCKED,
              [&](const Target& target) {
                require(target.trait != "busy" || arguments->timeoutMs > 0,
                        "a lock on a busy process has a timeout");
                return target.trait == "busy" ? CUDA_ERROR_NOT_READY : CUDA_SUCCESS;
              });
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs* /*arguments*/) {
  return step("checkpoint", pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_CHECKPOINTED,
              [](const Target& target) {
                if (target.trait == "managed") return CUDA_ERROR_NOT_SUPPORTED;
                if (!target.joined)
                  replace_shared_file("free", std::to_string(written_free_bytes() + target.bytes));
                return CUDA_SUCCESS;
              });
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs* arguments) {
  require(is_persistent() || state().started_by == getpid(),
          "a restore needs persistence mode or cuInit");
  while (std::filesystem::exists(shared_file("hold")))
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  if (pid == getpid()) {
    const std::scoped_lock lock(state().mutex);
    state().is_restored = true;
  }
  std::string name = "restore";
  for (unsigned i = 0; i < arguments->gpuPairsCount; ++i) {
    name += ":" + std::to_string(arguments->gpuPairs[i].oldUuid.bytes[15]) + ">" +
            std::to_string(arguments->gpuPairs[i].newUuid.bytes[15]);
  }
  return step(name, pid, CU_PROCESS_STATE_CHECKPOINTED, CU_PROCESS_STATE_LOCKED,
              [](Target& target) {
                if (target.trait == "imported") return CUDA_ERROR_NOT_SUPPORTED;
                if (target.trait == "lost") return CUDA_ERROR_OPERATING_SYSTEM;
                if (target.bytes > shared_free_bytes()) {
                  target.trait = "lost";
                  return CUDA_ERROR_OUT_OF_MEMORY;
                }
                if (!target.joined)
                  replace_shared_file("free", std::to_string(written_free_bytes() - target.bytes));
                return CUDA_SUCCESS;
              });
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs* /*arguments*/) {
  return step("unlock", pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING,
              [](const Target& /*target*/) { return CUDA_SUCCESS; });
}

extern "C" {

// The real one starts the driver without cuInit, and the process then counts as running CUDA.
int nvmlInit_v2() {
  if (std::getenv("FAKE_CUDA_JOINS") != nullptr && Target(getpid()).trait.empty()) {
    std::ofstream(shared_file(std::to_string(getpid()))) << "0 0 unlisted";
  }
  return 0;
}

int nvmlDeviceGetPersistenceMode(void* /*gpu*/, int* is_enabled) {
  *is_enabled = is_persistent() ? 1 : 0;
  return 0;
}

int nvmlDeviceGetCount_v2(unsigned* count) {
  require(Target(getpid()).state != CU_PROCESS_STATE_CHECKPOINTED,
          "a checkpointed process does not ask NVML, which would never answer");
  *count = static_cast<unsigned>(gpu_count());
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void** gpu) {
  constexpr int kNoPermission = 4;
  const char* unreadable = std::getenv("FAKE_NVML_UNREADABLE");
  if (unreadable != nullptr && std::stoul(unreadable) == index) return kNoPermission;
  *gpu = reinterpret_cast<void*>(std::uintptr_t{index});  // All but the first are always empty.
  return 0;
}

int nvmlDeviceGetUUID(void* gpu, char* uuid, unsigned size) {
  std::string name = "GPU-XXXX-XX-XX-XX-XXXXXX";
  const std::string byte =
      (is_another_machine() ? "b" : "a") + std::to_string(reinterpret_cast<std::uintptr_t>(gpu));
  for (std::size_t at = 0; (at = name.find('X')) != std::string::npos;) name.replace(at, 1, byte);
  std::snprintf(uuid, size, "%s", name.c_str());
  return 0;
}

int nvmlDeviceGetName(void* /*gpu*/, char* name, unsigned size) {
  const char* chosen = std::getenv("FAKE_NVML_MODEL");
  std::snprintf(name, size, "%s", chosen != nullptr ? chosen : "Fake GPU");
  return 0;
}

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  const char* chosen = std::getenv("FAKE_NVML_DRIVER");
  std::snprintf(version, size, "%s", chosen != nullptr ? chosen : "580.1");
  return 0;
}

int nvmlDeviceGetMemoryInfo(void* gpu, void* memory) {
  auto* words = static_cast<std::uint64_t*>(memory);
  words[0] = kProcessesGpuBytes;
  words[1] = free_by_nvml(gpu);
  words[2] = words[0] - words[1];
  return 0;
}

// A version, and then the total, reserved, free and used bytes.
int nvmlDeviceGetMemoryInfo_v2(void* gpu, void* memory) {
  auto* words = static_cast<std::uint64_t*>(memory);
  words[1] = kProcessesGpuBytes;
  words[2] = kGranularity;
  words[3] = std::min(free_by_nvml(gpu), words[1] - words[2]);
  words[4] = words[1] - words[2] - words[3];
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* gpu, unsigned* count, void* processes) {
  auto* words = static_cast<std::uint64_t*>(processes);
  *count = 0;
  for (const auto& [pid, target] : targets_on_gpu()) {
    if (gpu != nullptr || target.trait == "unlisted") continue;
    words[0] = static_cast<std::uint64_t>(pid);
    words[1] = target.bytes;
    words += 3;
    ++*count;
  }
  return 0;
}
}
