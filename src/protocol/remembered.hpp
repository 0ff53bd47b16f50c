#pragma once

#include <filesystem>
#include <vector>

#include "protocol/protocol.hpp"

namespace vramp::detail {

/// The names that come back, parked, whenever a keeper starts without them. They are in the user's
/// state directory, which outlasts a reboot: a folder for each keeper's directory, and in that one
/// Found record for each name. Clients write them, and the keeper only reads them.
class RememberedNames {
 public:
  explicit RememberedNames(const std::filesystem::path& keeper_directory);

  [[nodiscard]] bool empty() const;
  [[nodiscard]] bool contains(const std::string& name) const;

  /// A file that cannot be read is left out, and left as it is.
  [[nodiscard]] std::vector<BundleRecord> all() const;

  /// Both throw Error. When they return, the change is on the disk.
  void remember(const BundleRecord& bundle) const;
  void forget(const std::string& name) const;

 private:
  [[nodiscard]] std::filesystem::path file_of(const std::string& name) const;

  std::filesystem::path folder_;  // Empty if the user has no home.
};

}  // namespace vramp::detail
