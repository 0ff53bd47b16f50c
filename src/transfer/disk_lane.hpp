#pragma once

#include <memory>

#include "transfer/lane.hpp"
#include "transfer/slot.hpp"

namespace vramp::detail {

/// A lane that keeps `depth` O_DIRECT reads in flight: from one thread by io_uring or, where that
/// is forbidden, from `depth` threads. It takes only tasks that read files.
std::unique_ptr<Lane> start_disk_lane(StreamPool& streams, std::size_t depth,
                                      std::size_t slot_bytes);

/// 0 if this process may use io_uring, else the errno that says why not.
int io_uring_refusal();

}  // namespace vramp::detail
