#pragma once

#include <filesystem>
#include <span>

#include "saving/sockets.hpp"

namespace vramp::detail {

/// What a stopped tree has open or mapped, sorted by how it comes back.
struct TreeFiles {
  struct Held {
    HeldFile file;
    std::filesystem::path source;  ///< It opens the file while the tree is stopped.
  };

  std::vector<Held> held;
  std::vector<std::string> dependencies;
  std::vector<std::string> models;   ///< Among the dependencies.
  std::vector<std::string> written;  ///< Among the dependencies, and open for writing.
  std::vector<HeldFolder> folders;
  OpenSockets sockets;
  UnixSockets unix_sockets;
};

/// An image holds the files that may be gone or changed by its restore: temporary ones, deleted
/// ones and vramp's own libraries. It depends on the rest. A `standalone` one also holds what it
/// needs of the models. This takes the agents' links to the models out of `state`, the image's
/// folder. `parking_folder` counts as a folder that the tree has open. Throws Error (refused) for a
/// GPU that is still open.
TreeFiles survey_files(std::span<const pid_t> pids, const std::filesystem::path& state,
                       bool standalone, const std::filesystem::path& parking_folder);

}  // namespace vramp::detail
