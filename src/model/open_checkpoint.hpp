#pragma once

#include <memory>
#include <string>
#include <vector>

#include "transfer/source_file.hpp"
#include "vramp/checkpoint.hpp"

namespace vramp::detail {

/// A model whose headers have been checked. Its files stay open, so that what is loaded is what was
/// checked, whatever is renamed meanwhile.
struct OpenCheckpoint {
  CheckpointInfo info;
  std::vector<std::unique_ptr<SourceFile>> files;  ///< As info.files.
  std::filesystem::path location;                  ///< See real_location().

  static OpenCheckpoint open(const std::filesystem::path& path);

  /// Equal for the same tensors from the same, unchanged files, by whichever path they are reached.
  /// It comes from the headers and the files' stamps, not the data.
  [[nodiscard]] std::string fingerprint() const;
};

}  // namespace vramp::detail
