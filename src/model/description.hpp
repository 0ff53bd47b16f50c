#pragma once

#include "protocol/protocol.hpp"
#include "vramp/resident.hpp"

namespace vramp::detail {

BundleInfo describe(const BundleRecord& bundle);

}  // namespace vramp::detail
