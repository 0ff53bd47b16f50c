#pragma once

#include "transfer/pipeline.hpp"

namespace vramp::detail {

/// As Pipeline::read, by NVIDIA's libcufile.
void read_by_gds(Device& gpu, std::span<const FileRange> ranges, const TransferControl& control);

}  // namespace vramp::detail
