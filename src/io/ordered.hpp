#pragma once

#include <functional>

#include "io/request.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {

/// Pauses `stream` behind the work that it has now. When it gets there, `describe` gives the
/// request on `buffer`, that is done by vramp's engine, and `finished` is told; then the stream
/// goes on. Neither function may call the driver, and only the first may throw.
void perform_in_order(StreamView stream, const BufferExtent& buffer,
                      std::function<IoRequest()> describe,
                      std::function<void(const IoResult&)> finished);

}  // namespace vramp::detail
