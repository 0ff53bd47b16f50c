#pragma once

#include <CLI/CLI.hpp>

#include <string>
#include <vector>

namespace vramp::cli {

/// Adds `vramp help [COMMAND...]`. Call it after the other commands have been added.
void add_help_command(CLI::App& app);

/// If `words`, the arguments, begin with a command that `app` lacks: a message that says so and
/// suggests the nearest. Otherwise it is empty.
std::string fault_in_command(const CLI::App& app, const std::vector<std::string>& words);

}  // namespace vramp::cli
