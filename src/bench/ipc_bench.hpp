#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

struct IpcBenchOptions {
  std::string python = "python3";
  std::filesystem::path peer_library;
  std::size_t messages = 1'000'000;  ///< For the memory's figure. The others scale with it.
  Deadline deadline{};
};

/// Of one round, in seconds.
struct Latency {
  std::string name;
  double p50 = 0;
  double p999 = 0;
  double maximum = 0;
};

/// The first is what the others are compared with.
struct LatencyGroup {
  std::string name;
  std::vector<Latency> rows;
};

struct IpcBenchReport {
  std::vector<LatencyGroup> groups;
  std::size_t messages = 0;
  std::int64_t host_growth = 0;  ///< In both processes.
  std::int64_t device_growth = 0;
  std::string pythons_trouble;  ///< Why its figures are missing, if they are.
};

IpcBenchReport run_ipc_bench(Device& device, const IpcBenchOptions& options);

/// The other process, which obeys lines on stdin.
void serve_ipc_bench(Device& device, const IpcBenchOptions& options);

}  // namespace vramp::detail
