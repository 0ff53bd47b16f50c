#pragma once

#include <CLI/CLI.hpp>

#include <span>

namespace vramp::cli {

/// `vramp completion SHELL`.
void add_completion_command(CLI::App& app);

/// What the shells' scripts ask for. `words` follow "vramp", and the last is being typed. Prints
/// the candidates, one a line. Returns false where a path or a program goes, which shells know.
bool complete(const CLI::App& app, std::span<const std::string> words);

}  // namespace vramp::cli
