#pragma once

#include "cli/terminal.hpp"
#include "protocol/protocol.hpp"
#include "vramp/resident.hpp"

namespace vramp::cli {

/// As `ls --json` has it.
Json bundle_json(const BundleInfo& bundle);
Json object_json(const detail::BundleRecord& object);

}  // namespace vramp::cli
