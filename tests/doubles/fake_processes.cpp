// Checkpointing, and NVML. Several processes take part, so the state is in files, in the folder
// FAKE_CUDA_PROCESSES:
//
//   free     the free bytes of the first GPU
//   PID      "state bytes trait", for each process that counts as having started CUDA
//   steps    a line for each step that was taken
//
// The traits are none, busy, managed, imported, unlisted and lost. With FAKE_CUDA_KILL_AFTER=N the
// caller is killed after its Nth step.

#include <unistd.h>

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

constexpr std::uint64_t kProcessesGpuBytes = std::uint64_t{1} << 50U;

std::filesystem::path shared_file(const std::string& name) {
  const char* folder = std::getenv("FAKE_CUDA_PROCESSES");
  return std::filesystem::path(folder != nullptr ? folder : "/nonexistent") / name;
}

void replace_shared_file(const std::string& name, const std::string& content) {
  const auto draft = shared_file(".draft" + std::to_string(getpid()));
  std::ofstream(draft) << content;
  std::filesystem::rename(draft, shared_file(name));
}

std::uint64_t shared_free_bytes() {
  std::uint64_t bytes = 0;
  std::ifstream(shared_file("free")) >> bytes;
  return bytes;
}

struct Target {
  explicit Target(int pid) {
    std::ifstream(shared_file(std::to_string(pid))) >> state >> bytes >> trait;
  }

  unsigned state = 0;
  std::uint64_t bytes = 0;
  std::string trait;
};

CUresult step(const std::string& name, int pid, CUprocessState from, CUprocessState to,
              const std::function<CUresult(Target&)>& body) {
  Target target(pid);
  if (target.trait.empty()) return CUDA_ERROR_NOT_INITIALIZED;
  if (target.state != from) return CUDA_ERROR_ILLEGAL_STATE;
  std::this_thread::sleep_for(std::chrono::milliseconds(10));  // Time for a rival to get between.
  const CUresult result = body(target);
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
                replace_shared_file("free", std::to_string(shared_free_bytes() + target.bytes));
                return CUDA_SUCCESS;
              });
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs* arguments) {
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
                replace_shared_file("free", std::to_string(shared_free_bytes() - target.bytes));
                return CUDA_SUCCESS;
              });
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs* /*arguments*/) {
  return step("unlock", pid, CU_PROCESS_STATE_LOCKED, CU_PROCESS_STATE_RUNNING,
              [](const Target& /*target*/) { return CUDA_SUCCESS; });
}

extern "C" {

int nvmlInit_v2() { return 0; }

int nvmlDeviceGetCount_v2(unsigned* count) {
  *count = 1;
  return 0;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned /*index*/, void** gpu) {
  *gpu = &state();
  return 0;
}

int nvmlDeviceGetUUID(void* /*gpu*/, char* uuid, unsigned size) {
  std::snprintf(uuid, size, "GPU-a0a0a0a0-a0a0-a0a0-a0a0-a0a0a0a0a0a0");
  return 0;
}

int nvmlDeviceGetMemoryInfo(void* /*gpu*/, void* memory) {
  auto* words = static_cast<std::uint64_t*>(memory);
  words[0] = kProcessesGpuBytes;
  words[1] = shared_free_bytes();
  words[2] = words[0] - words[1];
  return 0;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void* /*gpu*/, unsigned* count, void* processes) {
  auto* words = static_cast<std::uint64_t*>(processes);
  *count = 0;
  for (const auto& entry : std::filesystem::directory_iterator(shared_file(""))) {
    const auto pid = std::strtoul(entry.path().filename().c_str(), nullptr, 10);
    const Target target(static_cast<int>(pid));
    if (target.trait.empty() || target.trait == "unlisted" ||
        target.state == CU_PROCESS_STATE_CHECKPOINTED)
      continue;
    words[0] = pid;
    words[1] = target.bytes;
    words += 3;
    ++*count;
  }
  return 0;
}
}
