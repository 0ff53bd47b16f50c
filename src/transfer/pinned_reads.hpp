#pragma once

#include <vector>

#include "transfer/pipeline.hpp"

namespace vramp::detail {

/// Reads cached files to a GPU with no copy by a CPU, by pinning their pages for a moment. How long
/// pinning takes differs fivefold between machines, so it goes on only while it measures faster
/// than `options.workers` threads would copy. Returns the ranges that it has left for the pipeline.
///
/// Unpinning may wait for the program's own GPU work, so this is for loads, and not for file I/O
/// that a stream may be waiting for. Progress counts against all of `ranges`.
std::vector<FileRange> read_by_pinning(Device& gpu, std::span<const FileRange> ranges,
                                       const PipelineOptions& options,
                                       const TransferControl& control);

}  // namespace vramp::detail
