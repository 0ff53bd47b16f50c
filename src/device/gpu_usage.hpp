#pragma once

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "vramp/device.hpp"

namespace vramp::detail {

struct GpuUsage {
  std::string uuid;
  MemoryInfo memory;

  /// Contexts included. The driver may number processes as another PID namespace does.
  std::map<pid_t, std::uint64_t> bytes_by_process;
};

/// Every GPU of the machine, by NVML: unlike a CUDA context, that takes none of the memory which it
/// reports. A process that is checkpointed must not call it. Throws Error (no_device,
/// device_failure).
std::vector<GpuUsage> read_gpu_usage();

}  // namespace vramp::detail
