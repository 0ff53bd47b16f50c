#pragma once

#include "cli/terminal.hpp"
#include "protocol/protocol.hpp"
#include "vramp/resident.hpp"

namespace vramp::cli {

/// As `ls --json` has it.
Json bundle_json(const BundleInfo& bundle);
Json object_json(const detail::BundleRecord& object);
Json savings_json(const detail::Savings& savings);

/// A line that says why the process's weights were copied, if they were.
void print_why_copied(pid_t pid, const detail::Savings& savings);

}  // namespace vramp::cli
