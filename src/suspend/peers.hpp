#pragma once

#include <istream>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "base/descriptor.hpp"
#include "suspend/process_handle.hpp"

// What /proc shows of the processes with which one works on the GPU.

namespace vramp::detail {

/// Whether it has a communicator.
bool uses_nccl(const ProcessHandle& process);

/// Whether it has memory that is suspended as a share. See device/share_table.hpp.
bool has_shares(const ProcessHandle& process);

inline bool has_gpu_peers(const ProcessHandle& process) {
  return has_shares(process) || uses_nccl(process);
}

/// Processes that hold a marker of the same number count as sharing memory. So those that were
/// suspended together are resumed together, even if the memory that tied them has gone since.
Descriptor make_group_marker(std::uint64_t number);

/// Adds the processes that share memory with any of `pids`, their descendants, and so on. Those
/// that cannot be seen are left out.
void add_sharers(std::set<pid_t>& pids);

/// The address of another host that the process has both called and been called by, as two of
/// NCCL's ranks do. A client or a database is only one of those.
std::optional<std::string> peer_on_another_host(const ProcessHandle& process);

/// The same from the text of /proc/net/tcp or tcp6, and the process's open files.
std::optional<std::string> peer_on_another_host(std::istream& connections,
                                                const std::set<std::string>& open_files);

}  // namespace vramp::detail
