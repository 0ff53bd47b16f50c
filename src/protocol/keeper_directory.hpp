#pragma once

#include <filesystem>
#include <optional>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// The keeper's directory, open, and known to be this user's alone. Move-only.
class KeeperDirectory {
 public:
  /// Nothing if it does not exist. Throws Error (keeper_failure) if others can get at it.
  static std::optional<KeeperDirectory> open(const std::filesystem::path& path);
  static KeeperDirectory create(const std::filesystem::path& path);

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }
  [[nodiscard]] const Descriptor& descriptor() const noexcept { return directory_; }

  /// These go through the descriptor, so they are short enough for a socket however long path() is,
  /// and cannot be redirected after the check.
  [[nodiscard]] std::filesystem::path socket() const { return entry("keeper.sock"); }
  [[nodiscard]] std::filesystem::path log() const { return entry("keeper.log"); }
  [[nodiscard]] std::filesystem::path ledger() const { return entry("ledger"); }
  static constexpr const char* kLockFileName = "turns";
  [[nodiscard]] std::filesystem::path lock_file() const { return entry(kLockFileName); }
  [[nodiscard]] std::filesystem::path caps_file() const { return entry("caps"); }
  [[nodiscard]] std::filesystem::path footprints() const { return of_this_namespace("suspended"); }
  [[nodiscard]] std::filesystem::path roster() const { return of_this_namespace("processes"); }

  /// Whether some keeper, alive or dead, has named bundles.
  [[nodiscard]] bool has_ledger() const;

 private:
  KeeperDirectory(std::filesystem::path path, Descriptor directory);
  [[nodiscard]] std::filesystem::path entry(const char* name) const;

  /// For what goes by pid.
  [[nodiscard]] std::filesystem::path of_this_namespace(const char* name) const;

  std::filesystem::path path_;
  Descriptor directory_;
};

}  // namespace vramp::detail
