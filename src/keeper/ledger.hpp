#pragma once

#include <cstdint>
#include <vector>

#include "share/keeper_directory.hpp"
#include "share/protocol.hpp"

namespace vramp::detail {

/// What a keeper leaves for the next, should it be killed: which names exist, and whether some
/// process still holds the memory behind them. Memory does not outlast a reboot, so nothing here is
/// synced, and a ledger that cannot be read counts as empty.
class Ledger {
 public:
  explicit Ledger(const KeeperDirectory& directory) : directory_(directory) {}

  [[nodiscard]] std::vector<BundleRecord> read() const;

  /// Replaces the file in one step; with no bundles, removes it. If it cannot be written it is
  /// removed too: better to forget a name than to bring back one that was dropped.
  void write(const std::vector<BundleRecord>& bundles) const;

  /// A descriptor that holds a lock for `storage_id`. Its copies share the lock, so the kernel
  /// keeps it for exactly as long as some process holds the storage.
  [[nodiscard]] Descriptor issue_token(std::uint64_t storage_id) const;
  [[nodiscard]] bool is_held(std::uint64_t storage_id) const;

  /// Random, and small enough to be the offset of a lock.
  static std::uint64_t new_storage_id();

 private:
  const KeeperDirectory& directory_;
};

}  // namespace vramp::detail
