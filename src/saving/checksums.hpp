#pragma once

#include <span>
#include <vector>

#include "saving/manifest.hpp"
#include "vramp/deadline.hpp"

// A file's checksum is the sum of the XXH3-64 hashes of its blocks of 1 MiB, each seeded with its
// offset. So many threads can read one file.

namespace vramp::detail {

/// One for each path, with the stamp that the file has now. Throws Error if one cannot be read, and
/// Error (file_changed) if one is written meanwhile. What it reads stays in the page cache.
std::vector<CheckedFile> check_files(std::span<const std::string> paths, const Deadline& deadline);

}  // namespace vramp::detail
