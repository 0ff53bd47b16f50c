#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "device/gpu_usage.hpp"
#include "vramp/deadline.hpp"

// NVML does not answer in a checkpointed process, so one that resumes itself has another ask.

namespace vramp::detail {

/// With this argument, the keeper's program prints encoded_gpu_usage() and exits.
inline constexpr std::string_view kGpuUsageArgument = "--gpu-usage-record";
std::string encoded_gpu_usage();

/// As read_gpu_usage(), without the processes.
std::vector<GpuUsage> read_gpu_usage_elsewhere(const Deadline& deadline);

}  // namespace vramp::detail
