#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "suspend/run_settings.hpp"

namespace vramp::detail {

struct LaunchOptions {
  std::vector<std::string> command;
  std::string name;  ///< It may be empty.
  bool legacy_ipc = false;
  bool cufile = false;

  /// The tree and the name are filled in.
  RunSettings rotation;

  /// Room to make before it starts, on the first GPU that it sees.
  std::uint64_t need = 0;
};

/// Both throw Error (not_found) if this installation has none.
std::filesystem::path preload_library();
std::filesystem::path cufile_drop_in();

/// Replaces this process with the command, under the preload library.
[[noreturn]] void become_program(const LaunchOptions& options);

}  // namespace vramp::detail
