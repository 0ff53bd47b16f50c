#pragma once

#include <filesystem>
#include <functional>
#include <optional>
#include <string>

namespace vramp::detail {

struct RestoredTree {
  std::string name;
  pid_t root = 0;
  bool is_asleep = false;  ///< A program without a GPU never is.
};

struct RestoreTreeOptions {
  std::optional<std::string> name;  ///< By default, the one that it had.
  bool asleep = false;              ///< It takes no GPU memory until its first CUDA call.

  /// If the image is the user's own and cannot be restored, this gets the reason, and the command
  /// that first started the program is run instead.
  std::function<void(const std::exception&)> before_starting_afresh{};

  /// Called once the tree runs.
  std::function<void(const RestoredTree&)> when_restored{};

  /// Called after that for each file that had changed and was put back as it was at the save, with
  /// its path and the one that has the newer contents.
  std::function<void(const std::string&, const std::string&)> when_displaced{};
};

/// Brings back the tree of an image, and stays as its supervisor. Call it before any thread is
/// started. If it throws, none of the tree is running, and no file has lost its contents.
[[noreturn]] void restore_tree(const std::filesystem::path& folder,
                               const RestoreTreeOptions& options);

}  // namespace vramp::detail
