#pragma once

#include <filesystem>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// A copy of `file` without a name; empty if there is room nowhere. Where the file system can, the
/// copy shares the file's blocks. Otherwise it is in the first of these that has room: `preferred`,
/// the file's own `folder`, and host memory.
Descriptor rescue_copy_of(const Descriptor& file, const std::filesystem::path& folder,
                          const std::filesystem::path& preferred);

}  // namespace vramp::detail
