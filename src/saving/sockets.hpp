#pragma once

#include <set>
#include <string>
#include <vector>

#include "saving/manifest.hpp"

// The sockets of this process's network namespace, as far as a save and a restore need them.

namespace vramp::detail {

using Inodes = std::set<std::uint64_t>;

struct UnixSockets {
  /// Connected to a process elsewhere, such as the keeper. A restore finds these hung up.
  std::vector<std::uint64_t> with_outside_peer;
  std::vector<std::string> bound_paths;
};

UnixSockets unix_sockets_among(const Inodes& sockets);
std::vector<Listener> listeners_among(const Inodes& sockets);

/// Throws Error (refused) if something listens where one of these would.
void require_free_ports(const std::vector<Listener>& wanted);

}  // namespace vramp::detail
