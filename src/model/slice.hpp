#pragma once

#include <span>

#include "transfer/strided_bytes.hpp"
#include "vramp/checkpoint.hpp"

namespace vramp::detail {

/// What a slice takes of one dimension.
struct AxisRange {
  std::uint64_t start = 0;
  std::uint64_t count = 0;
  std::uint64_t step = 1;
};

/// Where in its file the slice is, in as few runs as can be; `run_bytes` is 0 if it is empty. There
/// is a range for each dimension. Throws Error (invalid_argument) if one passes its end, or if the
/// slice cuts through a byte. Pure.
Runs runs_of_slice(const TensorInfo& tensor, std::span<const AxisRange> ranges);

}  // namespace vramp::detail
