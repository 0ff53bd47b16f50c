#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "keeper/ledger.hpp"

namespace vramp::detail {

struct Storage {
  StorageRecord record;
  std::vector<Descriptor> descriptors;  ///< In the protocol's order.

  /// From the last keeper's ledger, so it may have users that this keeper has not heard from.
  bool is_inherited = false;
  bool has_lost_its_source = false;  ///< So it cannot be parked.
  Deadline::Clock::time_point last_used = Deadline::Clock::now();

  /// Known from the last keeper's ledger, and not handed over yet.
  [[nodiscard]] bool is_awaited() const noexcept {
    return descriptors.empty() && record.is_parked == 0;
  }
};

/// The names, and the memory behind them, which goes with its last name. Every change is in the
/// ledger before the call returns.
class Catalog {
 public:
  struct Entry {
    std::string source;
    std::uint64_t generation = 0;
    std::shared_ptr<Storage> storage;
  };

  /// Takes over the ledger's names whose memory some process still holds.
  explicit Catalog(const Ledger& ledger);

  [[nodiscard]] const std::map<std::string, Entry>& entries() const noexcept { return entries_; }

  /// Null if there is none. Of two with the same content, one that is not awaited comes first.
  [[nodiscard]] std::shared_ptr<Storage> storage_like(const StorageRecord& wanted) const;
  [[nodiscard]] std::shared_ptr<Storage> storage_with_id(std::uint64_t id) const;
  [[nodiscard]] bool awaits_any() const;

  /// `descriptors` are the manifest and the pieces. It is kept only once it is bound.
  [[nodiscard]] std::shared_ptr<Storage> make_storage(StorageRecord record,
                                                      std::vector<Descriptor> descriptors) const;

  /// Gives the name to `storage`, as a new generation unless it has it already.
  void bind(const std::string& name, const std::string& source, std::shared_ptr<Storage> storage);
  void drop(const std::string& name);

  /// Frees its memory, unless its files could not give it back.
  bool park(Storage& storage);

  /// Forgets the awaited names whose last holder has gone.
  void forget_abandoned();

  /// `name` exists. The count of users is left to the caller.
  [[nodiscard]] BundleRecord record_of(const std::string& name) const;

  void save() const;

 private:
  const Ledger& ledger_;
  std::map<std::string, Entry> entries_;
};

}  // namespace vramp::detail
