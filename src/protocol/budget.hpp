#pragma once

#include <optional>

#include "protocol/keeper_directory.hpp"
#include "protocol/tenancy.hpp"

namespace vramp::detail {

/// What vramp may use. It is a JSON file in the keeper's directory. For the default directory,
/// which a restart empties, there is a copy among the user's settings.
struct Budget {
  GpuBytes gpus;
  std::optional<std::int64_t> host;
  std::string spill;

  /// Both throw Error; (invalid_file) for one that is damaged or from a later release.
  static Budget read(const KeeperDirectory& directory);
  void write(const KeeperDirectory& directory) const;

  /// `spill`, or else the first of the usual folders that is on a disk. Empty if none is.
  [[nodiscard]] std::string spill_folder() const;
};

}  // namespace vramp::detail
