#pragma once

#include <sys/types.h>

#include <filesystem>
#include <map>
#include <span>
#include <string>

#include "base/descriptor.hpp"
#include "saving/sockets.hpp"

// The files in CRIU's dump in `folder` that lead outside the tree. An earlier survey cannot tell
// which they are, since a socket's peer may hang up at any moment, and CRIU waits for ever if it
// gets a replacement for a socket that it saw as hung up.

namespace vramp::detail {

/// Throws Error (refused) if no restore could make one of the Unix sockets again. The tree must
/// still be stopped.
void require_restorable_sockets(const std::filesystem::path& folder, const OpenSockets& open);

/// Returns the descriptors that the restored tree gets in place of those files, by the names that
/// criu_restore() takes. A Unix socket is hung up, and a stale file in /proc or /sys is empty.
/// Throws Error (refused) if the peer of a datagram socket is missing.
std::map<std::string, Descriptor> replace_outside_files(const std::filesystem::path& folder,
                                                        std::span<const pid_t> own_ids);

}  // namespace vramp::detail
