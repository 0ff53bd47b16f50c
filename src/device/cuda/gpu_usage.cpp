#include "device/gpu_usage.hpp"

#include <dlfcn.h>

#include <array>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "device/cuda/driver.hpp"
#include "vramp/error.hpp"

// NVML's header is in none of the wheels that the build uses, and this is all that it needs of it.

namespace vramp::detail {
namespace {

struct NvmlProcess {
  unsigned pid = 0;
  std::uint64_t bytes = 0;  // All ones if it is not known.
  std::array<unsigned, 2> mig_instance{};
};

template <class... Args>
void call_nvml(const char* symbol, Args... args) {
  static void* const library = dlopen("libnvidia-ml.so.1", RTLD_NOW | RTLD_LOCAL);
  const auto function = reinterpret_cast<int (*)(Args...)>(own_lookup_in(library, symbol));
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

/// Calls `read` with the handle of each GPU. One that may not be read is left out: a container may
/// lack permission for it, or it may be divided by MIG. Throws only if that leaves none.
template <class Read>
void for_each_readable_gpu(Read read) {
  [[maybe_unused]] static const bool started = (call_nvml("nvmlInit_v2"), true);
  unsigned count = 0;
  call_nvml("nvmlDeviceGetCount_v2", &count);
  std::vector<std::exception_ptr> failures;
  for (unsigned index = 0; index < count; ++index) {
    const auto failure = failure_of([&] {
      void* gpu = nullptr;
      call_nvml("nvmlDeviceGetHandleByIndex_v2", index, &gpu);
      read(gpu);
    });
    if (failure) failures.push_back(failure);
  }
  if (count > 0 && failures.size() == count) std::rethrow_exception(failures.front());
}

GpuUsage usage_of_gpu(void* gpu) {
  NvmlMemory memory;
  std::vector<NvmlProcess> processes(4096);
  auto count = static_cast<unsigned>(processes.size());
  call_nvml("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count,
            static_cast<void*>(processes.data()));
  processes.resize(count);
  // Second, so that what a process frees meanwhile is in one of the two.
  call_nvml("nvmlDeviceGetMemoryInfo", gpu, static_cast<void*>(&memory));

  GpuUsage usage{uuid_of_nvml_device(gpu), {.free = memory.free, .total = memory.total}, {}};
  for (const NvmlProcess& process : processes) {
    if (process.bytes != UINT64_MAX)
      usage.bytes_by_process[static_cast<pid_t>(process.pid)] += process.bytes;
  }
  return usage;
}

}  // namespace

std::string uuid_of_nvml_device(void* gpu) {
  std::array<char, 96> uuid{};
  call_nvml("nvmlDeviceGetUUID", gpu, uuid.data(), static_cast<unsigned>(uuid.size()));
  return uuid.data();
}

std::vector<GpuUsage> read_gpu_usage() {
  std::vector<GpuUsage> all;
  for_each_readable_gpu([&](void* gpu) { all.push_back(usage_of_gpu(gpu)); });
  return all;
}

GpuInventory read_gpu_inventory() {
  GpuInventory inventory;
  std::array<char, 96> words{};
  for_each_readable_gpu([&](void* gpu) {
    call_nvml("nvmlDeviceGetName", gpu, words.data(), static_cast<unsigned>(words.size()));
    inventory.gpus.push_back({uuid_of_nvml_device(gpu), words.data()});
  });
  call_nvml("nvmlSystemGetDriverVersion", words.data(), static_cast<unsigned>(words.size()));
  inventory.driver = words.data();
  return inventory;
}

bool has_unreadable_gpu(std::span<const GpuUsage> usage) {
  unsigned count = 0;
  call_nvml("nvmlDeviceGetCount_v2", &count);
  return usage.size() < count;
}

bool gpus_are_persistent() {
  bool are_all = true;
  const auto failure = failure_of([&] {
    for_each_readable_gpu([&](void* gpu) {
      int is_enabled = 0;
      call_nvml("nvmlDeviceGetPersistenceMode", gpu, &is_enabled);
      are_all = are_all && is_enabled != 0;
    });
  });
  return are_all && !failure;
}

}  // namespace vramp::detail
