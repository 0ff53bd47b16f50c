#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"

namespace vramp::detail {

struct SaveTreeOptions {
  bool keep_running = false;
  bool standalone = false;  ///< The image holds the weights, and does not depend on their files.

  /// For its queued GPU work, and for room if it has to be woken first.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  Deadline deadline{};
};

struct SavedTree {
  std::size_t processes = 0;
  std::uint64_t bytes = 0;                   ///< Of the image.
  std::uint64_t referred_bytes = 0;          ///< Of the files outside it that it depends on.
  std::vector<std::string> written_files{};  ///< Those of them that the tree has open for writing.
};

/// Makes an image of a tree that `vramp run --savable` started, and ends the tree. If it throws,
/// the tree runs, unless the message says otherwise, and any earlier image in `folder` is whole.
SavedTree save_tree(pid_t pid, const std::filesystem::path& folder, const SaveTreeOptions& options);

}  // namespace vramp::detail
