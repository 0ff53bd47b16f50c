#pragma once

#include <array>
#include <string>
#include <vector>

#include "device/no_gpu.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

struct GpuSurvey {
  std::vector<Device*> gpus;  ///< Those that this process can see, by ordinal.
  int driver_version = 0;     ///< The CUDA version that it supports: 13000 is 13.0.
  NoGpu absence;              ///< If there are none.
};

/// Starts the driver, but no context. Throws Error (forked) where a parent process had started it.
const GpuSurvey& survey_gpus();

/// "13.0" for 13000.
std::string cuda_version_name(int version);

/// Whether Device::open() would understand it, whether or not there is such a device.
bool is_device_name(std::string_view name);

/// "GPU-...", as nvidia-smi prints it. Throws Error (invalid_argument).
std::array<char, 16> parse_uuid(const std::string& name);

/// This process's name for the device with `uuid`; the UUID itself if it cannot see that device.
std::string local_device_name(const std::string& uuid);

}  // namespace vramp::detail
