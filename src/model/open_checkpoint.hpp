#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "protocol/reading.hpp"
#include "remote/remote_file.hpp"
#include "transfer/source_file.hpp"
#include "vramp/checkpoint.hpp"

namespace vramp::detail {

/// A model whose headers have been checked. Its files stay open, so that what is loaded is what was
/// checked, whatever is renamed meanwhile.
struct OpenCheckpoint {
  CheckpointInfo info;
  std::vector<std::unique_ptr<SourceFile>> files;         ///< As info.files.
  std::vector<std::unique_ptr<RemoteFile>> remote_files;  ///< In their place, for a URL.
  std::filesystem::path location;                         ///< See real_location(). Empty for a URL.

  /// Its type is spelled in full, and is empty if no tensor has to be converted.
  Reading reading;

  static OpenCheckpoint open(const std::filesystem::path& path, const Reading& reading = {});

  /// As info.tensors and info.bytes, after the conversion.
  [[nodiscard]] std::vector<TensorInfo> tensors_on_device() const;
  [[nodiscard]] std::uint64_t bytes_on_device() const;

  /// Equal for the same tensors from the same, unchanged files, by whichever path they are reached.
  /// It comes from the headers and the files' stamps, not the data.
  [[nodiscard]] std::string fingerprint() const;
};

/// Checks a file's header, and adds the file and those of its tensors that are `wanted`.
void add_tensors_of_file(
    CheckpointInfo& info, const std::filesystem::path& path, std::uint64_t file_bytes,
    const std::string& prefix,
    const std::function<std::string(std::uint64_t offset, std::size_t bytes)>& read,
    const std::function<bool(const std::string& name)>& wanted);

}  // namespace vramp::detail
