#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace vramp::detail {

struct LaunchOptions {
  std::vector<std::string> command;
  std::string name;  ///< It may be empty.
  bool legacy_ipc = false;
  bool cufile = false;
};

/// Both throw Error (not_found) if this installation has none.
std::filesystem::path preload_library();
std::filesystem::path cufile_drop_in();

/// Replaces this process with the command, under the preload library.
[[noreturn]] void become_program(const LaunchOptions& options);

}  // namespace vramp::detail
