#pragma once

#include <map>
#include <string>
#include <vector>

#include "saving/manifest.hpp"

// The sockets of this process's network namespace, as far as a save and a restore need them.

namespace vramp::detail {

/// The inode of each of a tree's sockets, with its file in /proc/PID/fdinfo.
using OpenSockets = std::map<std::uint64_t, std::string>;

struct UnixSockets {
  /// Connected to a process elsewhere, such as the keeper. CRIU is told to leave those peers out.
  std::vector<std::uint64_t> with_outside_peer;
  std::vector<std::string> bound_paths;
};

UnixSockets unix_sockets_among(const OpenSockets& sockets);
std::vector<Listener> listeners_among(const OpenSockets& sockets);

/// Throws Error (refused) if something listens where one of these would.
void require_free_ports(const std::vector<Listener>& wanted);

}  // namespace vramp::detail
