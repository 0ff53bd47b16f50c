#pragma once

#include <sys/types.h>

#include <filesystem>
#include <span>

namespace vramp::detail {

/// Takes out of CRIU's dump of those processes what belongs to the moment of the save, and would
/// spoil its restores. Call it before the image is committed. Throws Error.
void amend_dump(const std::filesystem::path& folder, std::span<const pid_t> pids);

}  // namespace vramp::detail
