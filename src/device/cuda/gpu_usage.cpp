#include "device/gpu_usage.hpp"

#include <dlfcn.h>

#include <array>

#include "base/text.hpp"
#include "vramp/error.hpp"

// NVML's header is in none of the wheels that the build uses, and this is all that it needs of it.

namespace vramp::detail {
namespace {

struct NvmlMemory {
  std::uint64_t total = 0;
  std::uint64_t free = 0;
  std::uint64_t used = 0;
};

struct NvmlProcess {
  unsigned pid = 0;
  std::uint64_t bytes = 0;  // All ones if it is not known.
  std::array<unsigned, 2> mig_instance{};
};

template <class... Args>
void call_nvml(const char* symbol, Args... args) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto function =
      reinterpret_cast<int (*)(Args...)>(library != nullptr ? dlsym(library, symbol) : nullptr);
  if (function == nullptr) {
    throw Error(Errc::no_device, "nvml",
                text("NVIDIA's libnvidia-ml.so.1 is missing, or has no {}", symbol),
                "It comes with the driver. A container needs the driver capability 'utility'.");
  }
  if (const int result = function(args...); result != 0) {
    throw Error(Errc::device_failure, "nvml",
                text("cannot read the GPUs' memory: {} answers {}", symbol, result),
                "See what `nvidia-smi` says.");
  }
}

GpuUsage usage_of_gpu(unsigned index) {
  void* gpu = nullptr;
  std::array<char, 96> uuid{};
  NvmlMemory memory;
  std::vector<NvmlProcess> processes(4096);
  auto count = static_cast<unsigned>(processes.size());
  call_nvml("nvmlDeviceGetHandleByIndex_v2", index, &gpu);
  call_nvml("nvmlDeviceGetUUID", gpu, uuid.data(), static_cast<unsigned>(uuid.size()));

  call_nvml("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count,
            static_cast<void*>(processes.data()));
  processes.resize(count);
  // Second, so that what a process frees meanwhile is in one of the two.
  call_nvml("nvmlDeviceGetMemoryInfo", gpu, static_cast<void*>(&memory));

  GpuUsage usage{uuid.data(), {.free = memory.free, .total = memory.total}, {}};
  for (const NvmlProcess& process : processes) {
    if (process.bytes != UINT64_MAX)
      usage.bytes_by_process[static_cast<pid_t>(process.pid)] += process.bytes;
  }
  return usage;
}

}  // namespace

std::vector<GpuUsage> read_gpu_usage() {
  [[maybe_unused]] static const bool started = (call_nvml("nvmlInit_v2"), true);
  unsigned count = 0;
  call_nvml("nvmlDeviceGetCount_v2", &count);
  std::vector<GpuUsage> all;
  all.reserve(count);
  for (unsigned index = 0; index < count; ++index) all.push_back(usage_of_gpu(index));
  return all;
}

}  // namespace vramp::detail
