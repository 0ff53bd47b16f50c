#pragma once

#include "cli/terminal.hpp"
#include "vramp/resident.hpp"

namespace vramp::cli {

/// As `ls --json` has it.
Json bundle_json(const BundleInfo& bundle);

}  // namespace vramp::cli
