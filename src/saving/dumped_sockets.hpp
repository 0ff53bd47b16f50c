#pragma once

#include <cstdint>
#include <filesystem>
#include <vector>

namespace vramp::detail {

/// The inodes of the Unix sockets that CRIU's dump in `folder` shows as connected to a process
/// elsewhere. A restore must replace exactly these. An earlier survey cannot tell which they are,
/// since a peer may hang up at any moment, and CRIU waits for ever if it gets a replacement for a
/// socket that it saw as hung up. Throws Error (refused) if CRIU could not restore one of the
/// sockets.
std::vector<std::uint64_t> dumped_sockets_with_outside_peers(const std::filesystem::path& folder);

}  // namespace vramp::detail
