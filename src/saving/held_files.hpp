#pragma once

#include <map>

#include "saving/tree_files.hpp"

// Copying the program's files into an image, and out of it. `state` is the image's folder.

namespace vramp::detail {

/// The tree is stopped.
std::vector<HeldFile> hold_files(const std::vector<TreeFiles::Held>& files,
                                 const std::filesystem::path& state);

/// Files that have changed since the save, and had to make way for the image's. They keep their
/// bytes under a second name, and get their own back at destruction.
class DisplacedFiles {
 public:
  DisplacedFiles() = default;
  DisplacedFiles(const DisplacedFiles&) = delete;
  DisplacedFiles& operator=(const DisplacedFiles&) = delete;
  ~DisplacedFiles();

  /// Call it before `path` is replaced.
  void add(const std::string& path);

  /// Leaves the image's files in place, and returns the second names by the paths. Those in
  /// /dev/shm are removed instead, since they are the memory of processes that have ended.
  std::map<std::string, std::string> commit();

 private:
  std::map<std::string, std::string> second_names_;
};

/// Makes the folders and files again. Returns those that CRIU is to be given, by its ids.
std::map<std::string, Descriptor> return_files(const ImageManifest& manifest,
                                               const std::filesystem::path& state,
                                               DisplacedFiles& displaced);

}  // namespace vramp::detail
