#include "model/slice.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "format/safetensors.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

Error bad_slice(const TensorInfo& tensor, std::string_view fault) {
  return {Errc::invalid_argument, tensor.name,
          text("the slice of tensor {}, {} {}, {}", quote(tensor.name), to_string(tensor.dtype),
               shape_text(tensor.shape), fault)};
}

bool is_within(const AxisRange& range, std::int64_t extent) {
  const auto end = static_cast<std::uint64_t>(extent);
  return range.count == 0 || (range.step > 0 && range.start < end &&
                              range.count - 1 <= (end - 1 - range.start) / range.step);
}

}  // namespace

Runs runs_of_slice(const TensorInfo& tensor, std::span<const AxisRange> ranges) {
  if (!std::ranges::equal(ranges, tensor.shape, is_within))
    throw bad_slice(tensor, "is not within it");
  if (std::ranges::any_of(ranges, [](const AxisRange& range) { return range.count == 0; }))
    return {tensor.offset, 0, {}};

  // In bits, until all of it is known.
  std::uint64_t pitch = bits_per_element(tensor.dtype);
  Runs runs{0, pitch, {}};
  for (std::size_t axis = ranges.size(); axis-- > 0;) {
    const AxisRange& range = ranges[axis];
    runs.offset += range.start * pitch;
    if (range.count > 1 && runs.axes.empty() && runs.run_bytes == range.step * pitch) {
      runs.run_bytes *= range.count;
    } else if (range.count > 1) {
      runs.axes.push_back({range.count, range.step * pitch});
    }
    pitch *= static_cast<std::uint64_t>(tensor.shape[axis]);
  }

  const auto to_bytes = [&](std::uint64_t& bits) {
    if (bits % 8 != 0) throw bad_slice(tensor, "cuts through a byte");
    bits /= 8;
  };
  to_bytes(runs.offset);
  to_bytes(runs.run_bytes);
  for (Runs::Axis& axis : runs.axes) to_bytes(axis.stride);
  runs.offset += tensor.offset;
  return runs;
}

}  // namespace vramp::detail
