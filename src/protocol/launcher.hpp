#pragma once

#include <filesystem>

#include "protocol/keeper_directory.hpp"

namespace vramp::detail {

/// The keeper's program, which is installed beside the library.
std::filesystem::path keeper_program();

/// Starts a keeper, detached, and returns once it listens or has found that another holds the
/// directory's lock. Throws Error (keeper_failure) with its complaint if it cannot start.
void launch_keeper(const KeeperDirectory& directory, const Deadline& deadline);

}  // namespace vramp::detail
