#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "base/fields.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// As nvmlDeviceGetMemoryInfo fills it.
struct NvmlMemory {
  std::uint64_t total = 0;
  std::uint64_t free = 0;
  std::uint64_t used = 0;
};

struct GpuUsage {
  std::string uuid;
  MemoryInfo memory;

  /// Contexts included. The driver may number processes as another PID namespace does.
  std::map<pid_t, std::uint64_t> bytes_by_process;
};

/// Every GPU that may be read, by NVML: unlike a CUDA context, that takes none of the memory which
/// it reports. The figures are the true ones, under `vramp run` too. A process that is checkpointed
/// must not call it. Throws Error (no_device, device_failure).
std::vector<GpuUsage> read_gpu_usage();

struct GpuModel {
  std::string uuid;
  std::string model;

  bool operator==(const GpuModel&) const = default;

  static auto fields(auto& self) { return std::tuple(field(1, self.uuid), field(2, self.model)); }
};

struct GpuInventory {
  std::string driver;  ///< Its version.
  std::vector<GpuModel> gpus;

  static auto fields(auto& self) { return std::tuple(field(1, self.driver), field(2, self.gpus)); }
};

/// Throws as read_gpu_usage() does.
GpuInventory read_gpu_inventory();

/// `gpu` is one of NVML's handles. Throws as read_gpu_usage() does.
std::string uuid_of_nvml_device(void* gpu);

/// Whether `usage`, which this process has read, leaves out a GPU of the machine.
bool has_unreadable_gpu(std::span<const GpuUsage> usage);

/// Whether those GPUs are in persistence mode; false if that cannot be told.
bool gpus_are_persistent();

}  // namespace vramp::detail
