#pragma once

#include <filesystem>
#include <map>
#include <string>

#include "base/descriptor.hpp"
#include "saving/sockets.hpp"

// The Unix sockets that CRIU's dump in `folder` shows as connected to a process elsewhere. An
// earlier survey cannot tell which they are, since a peer may hang up at any moment, and CRIU waits
// for ever if it gets a replacement for a socket that it saw as hung up.

namespace vramp::detail {

/// Throws Error (refused) if no restore could make one of them again. The tree is still stopped.
void require_restorable_sockets(const std::filesystem::path& folder, const OpenSockets& open);

/// For criu_restore(). Each is hung up. Throws Error (refused) if the peer of a datagram socket is
/// missing.
std::map<std::string, Descriptor> replacements_for_sockets(const std::filesystem::path& folder);

}  // namespace vramp::detail
