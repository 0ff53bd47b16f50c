#pragma once

#include <cstdint>
#include <vector>

#include "protocol/keeper_directory.hpp"
#include "protocol/protocol.hpp"

namespace vramp::detail {

/// What a keeper leaves for the next, should it be killed: which names exist, and whether some
/// process still holds the memory behind them. It is a folder with one file for each name and one
/// for each storage, so a change costs the same however many there are, and a write that fails
/// affects no other name. Memory does not outlast a reboot, so nothing here is synced.
class Ledger {
 public:
  explicit Ledger(const KeeperDirectory& directory);

  /// Returns the names, and removes the files that are damaged or belong to none of them.
  [[nodiscard]] std::vector<BundleRecord> recover() const;

  /// Replaces the name's file in one step. Throws Error, and leaves the file as it was.
  void write(const BundleRecord& bundle) const;
  void erase(const std::string& name) const noexcept;

  /// A descriptor that holds a lock for `storage_id`. Its copies share the lock, so the kernel
  /// keeps it for exactly as long as some process holds the storage.
  [[nodiscard]] Descriptor issue_token(std::uint64_t storage_id) const;
  [[nodiscard]] bool is_held(std::uint64_t storage_id) const;
  void erase_token(std::uint64_t storage_id) const noexcept;

 private:
  [[nodiscard]] std::filesystem::path file_of(const std::string& name) const;
  [[nodiscard]] std::filesystem::path token_of(std::uint64_t storage_id) const;
  void make_folder() const noexcept;

  std::filesystem::path folder_;
};

}  // namespace vramp::detail
