#pragma once

#include <optional>
#include <string>
#include <vector>

#include "snapshot/savings.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {

/// A process of the roster, with its CUDA descendants.
struct ListedProcess {
  pid_t pid = 0;
  std::string name;
  std::string command;
  std::vector<pid_t> cuda_pids{};
  std::optional<ProcessState> state{};  ///< Nothing if they cannot be asked, as when stopped.
  std::vector<std::string> devices{};

  std::uint64_t bytes = 0;  ///< What they have on GPUs when they run.
  std::uint64_t gpu_bytes = 0;
  std::uint64_t host_bytes = 0;
  std::uint64_t disk_bytes = 0;
  std::string folder{};
  Savings savings{};
};

/// One that is another's descendant is left out, unless it has a name or is under --each.
std::vector<ListedProcess> list_processes();

}  // namespace vramp::detail
