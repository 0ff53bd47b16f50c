#pragma once

#include "protocol/keeper_directory.hpp"

namespace vramp::detail {

/// Starts a keeper, detached, and returns once it listens or has found that another holds the
/// directory's lock. Throws Error (keeper_failure) with its complaint if it cannot start.
void launch_keeper(const KeeperDirectory& directory, const Deadline& deadline);

}  // namespace vramp::detail
