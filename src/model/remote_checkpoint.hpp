#pragma once

#include "model/open_checkpoint.hpp"
#include "transfer/plan.hpp"
#include "vramp/bundle.hpp"

// Models on a web server or in S3. docs/loading.md says which files an address means.

namespace vramp::detail {

/// The result has remote files, and no location.
OpenCheckpoint open_remote_checkpoint(const std::string& url, const std::string& variant);

/// As read_ranges(), over many connections at once. The ranges of a file are in order. If the
/// checkpoint's reading has a type, there must be one range for each tensor, of its size in the
/// file, and the tensors are converted on their way.
void download_ranges(const OpenCheckpoint& checkpoint, std::span<const FileRange> ranges,
                     Device& device, const LoadOptions& options);

}  // namespace vramp::detail
