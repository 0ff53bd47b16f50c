#pragma once

#include <optional>

#include "transfer/task.hpp"
#include "vramp/checkpoint.hpp"
#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

// What the hardware can do, measured without the pipeline. Rates are in bytes a second.

namespace vramp::detail {

/// The best of several rounds of large copies from pinned memory. On the host, that is memcpy from
/// as many threads as a load has.
double measure_link_rate(Device& device, Direction direction);

/// The best of several depths and block sizes, each reading the files whole with O_DIRECT. Nothing
/// if their file system refuses that.
std::optional<double> measure_disk_rate(const CheckpointInfo& model, const Deadline& deadline);

void read_into_page_cache(const CheckpointInfo& model, const Deadline& deadline);

/// False if the files stay cached, as on tmpfs.
bool evict_from_page_cache(const CheckpointInfo& model);

}  // namespace vramp::detail
