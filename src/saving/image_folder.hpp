#pragma once

#include <filesystem>

#include "base/descriptor.hpp"
#include "saving/manifest.hpp"

namespace vramp::detail {

/// The folder of an image, locked for as long as this object exists. It has the manifest, and a
/// folder with the state that the manifest names. Replacing the manifest replaces the image.
class ImageFolder {
 public:
  /// Makes the folder if need be, and a new, empty state in it. Destruction removes that unless it
  /// is committed. Throws Error (refused) if another user owns the folder or can write to it.
  static ImageFolder for_saving(const std::filesystem::path& path, const Deadline& deadline);

  /// Throws likewise, for any part of the image, and Error (invalid_file) if the manifest is
  /// damaged or of a later version.
  static ImageFolder for_restoring(const std::filesystem::path& path);

  ImageFolder(const ImageFolder&) = delete;
  ImageFolder& operator=(const ImageFolder&) = delete;
  ~ImageFolder();

  [[nodiscard]] std::filesystem::path state() const { return path_ / manifest_.state; }
  [[nodiscard]] ImageManifest& manifest() noexcept { return manifest_; }
  [[nodiscard]] const ImageManifest& manifest() const noexcept { return manifest_; }

  /// Has the disk begin on what is in the state so far.
  void start_writing() const noexcept;

  /// Lists the state in the manifest, and makes that the folder's image once all is on the disk.
  void commit(const Deadline& deadline);

  /// Reads all of the state. Throws Error (invalid_file) if any of it is not as it was saved.
  void verify() const;

 private:
  enum class Use { saving, restoring };
  ImageFolder(const std::filesystem::path& path, Use use, const Deadline& deadline);

  [[nodiscard]] ImageManifest read_manifest() const;
  void remove_other_states(const std::string& kept) const noexcept;

  std::filesystem::path path_;
  Descriptor folder_;
  Use use_;
  ImageManifest manifest_;
  bool is_committed_ = false;
};

}  // namespace vramp::detail
