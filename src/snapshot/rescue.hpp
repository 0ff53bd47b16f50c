#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// A copy of `file`, which is in `folder`, without a name; empty if there is room nowhere. Where
/// the file system can, the copy shares the file's blocks. Otherwise it is in the first of `places`
/// that has room. Each is a folder, or empty for host memory.
Descriptor rescue_copy_of(const Descriptor& file, const std::filesystem::path& folder,
                          const std::vector<std::string>& places);

}  // namespace vramp::detail
