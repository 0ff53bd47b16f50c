#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"

namespace vramp::detail {

/// The keeper's program, which is installed beside the library.
std::filesystem::path keeper_program();

/// Starts that program in a session of its own, without LD_PRELOAD, and waits until it has closed
/// its stderr to say that it is ready. Returns what it wrote there, which is a failure to start.
/// `role` names it in errors: "the keeper".
std::string start_detached(std::vector<std::string> arguments, const std::string& role,
                           const Deadline& deadline);

}  // namespace vramp::detail
