#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "suspend/run_settings.hpp"

namespace vramp::detail {

struct LaunchOptions {
  std::vector<std::string> command;
  std::string name;  ///< It may be empty.
  bool legacy_ipc = false;
  bool cufile = false;
  bool trust_files = false;

  /// The tree, the name and the cap are filled in.
  RunSettings rotation;

  /// Room to make before it starts, on the first GPU that it sees.
  std::uint64_t need = 0;

  /// The most that the tree may have on each GPU.
  std::optional<std::uint64_t> memory;
};

/// Both throw Error (not_found) if this installation has none.
std::filesystem::path preload_library();
std::filesystem::path cufile_drop_in();

/// Replaces this process with the command, under the preload library.
[[noreturn]] void become_program(const LaunchOptions& options);

}  // namespace vramp::detail
