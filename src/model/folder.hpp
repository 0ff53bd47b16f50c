#pragma once

#include <filesystem>
#include <string>
#include <vector>

// Which files a path means. docs/loading.md gives the rules.

namespace vramp::detail {

/// The weights of one model, or of one part of a pipeline: an index, or else plain files.
struct Component {
  std::string prefix;  ///< Goes before the name of each tensor.
  std::filesystem::path index;
  std::vector<std::filesystem::path> files;
};

/// Throws Error if there are no weights, a shard is missing, or nothing decides between two sets.
/// With a `variant`, a folder's weights of that variant are taken wherever there are some.
std::vector<Component> find_components(const std::filesystem::path& path,
                                       const std::string& variant = {});

/// A path that means the same files as `path` does now, to any process, even after a link or a
/// Hugging Face branch on the way has been pointed elsewhere.
std::filesystem::path real_location(const std::filesystem::path& path);

/// Equal for absolute paths that lead to versions of one model: a folder and the weights in it,
/// whatever their sharding, and the snapshots of a Hugging Face repository. It reads no file.
std::filesystem::path model_of(const std::filesystem::path& path);

/// The path itself, or a URL without its secrets.
std::string shown_path(const std::filesystem::path& path);

/// The name that a bundle from `path` gets unless the user gives one.
std::string default_bundle_name(const std::filesystem::path& path);

/// All of an index or another small file.
std::string read_small_file(const std::filesystem::path& path);

}  // namespace vramp::detail
