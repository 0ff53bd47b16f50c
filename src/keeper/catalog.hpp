#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <unordered_map>
#include <vector>

#include "keeper/ledger.hpp"

namespace vramp::detail {

class Session;

/// In the protocol's order. A reply that is still on its way shares them with the storage.
using SharedDescriptors = std::shared_ptr<const std::vector<Descriptor>>;

/// One copy of a model, or a shared object. Only the Catalog changes it.
struct Storage {
  StorageRecord record;
  SharedDescriptors descriptors{};  ///< Null while it is parked, awaited or dropped.
  std::set<std::string> names{};
  std::set<Session*> users{};
  BundleRecord last_name{};  ///< Set once it is dropped.

  /// From the last keeper's ledger, so it may have users that this keeper has not heard from.
  bool is_inherited = false;
  Deadline::Clock::time_point last_used = Deadline::Clock::now();

  [[nodiscard]] bool is_parked() const noexcept { return record.is_parked; }

  /// Whether it has lost its last name, so that only its users hold the memory.
  [[nodiscard]] bool is_dropped() const noexcept { return names.empty(); }

  /// Whether it is known from the last keeper's ledger, and not handed over yet.
  [[nodiscard]] bool is_awaited() const noexcept {
    return !descriptors && !is_parked() && !is_dropped();
  }

  /// What its pieces take on a GPU, whether or not it is parked. Empty on the host.
  [[nodiscard]] GpuBytes gpu_bytes() const;
};

/// The names, the storages behind them, and their users. A storage lasts while it has a name or a
/// user. No call about one name or storage depends on how many others there are. Every change of a
/// name is in the ledger before the call returns, if the disk allows.
class Catalog {
 public:
  struct Entry {
    std::string source;
    std::uint64_t generation = 0;
    Storage* storage = nullptr;
    std::set<std::string> models{};  ///< Its keys among the default names; none if it is not one.
  };

  /// Takes over the ledger's names whose memory some process still holds.
  explicit Catalog(const Ledger& ledger);

  [[nodiscard]] const std::map<std::string, Entry>& entries() const noexcept { return entries_; }
  [[nodiscard]] const std::set<Storage*>& awaited() const noexcept { return awaited_; }
  [[nodiscard]] const std::set<Storage*>& dropped() const noexcept { return dropped_; }

  /// The bundles that take room on a GPU, have no user, and have files to come back from.
  [[nodiscard]] const std::set<Storage*>& unused_on_gpus() const noexcept { return unused_; }

  /// What all storages take on each GPU, dropped ones included.
  [[nodiscard]] const GpuBytes& gpu_bytes() const noexcept { return gpu_bytes_; }

  /// Each returns null if there is none. storage_like() finds only what has a name, and of two with
  /// the same content prefers one that is not awaited.
  [[nodiscard]] Storage* storage_named(const std::string& name) const;
  [[nodiscard]] Storage* storage_like(const StorageRecord& wanted) const;
  [[nodiscard]] Storage* storage_with_id(std::uint64_t id) const;

  /// The default names that hold some version of the same model on the same device.
  [[nodiscard]] std::set<std::string> default_names_like(const BundleRecord& wanted) const;

  /// `name` exists. The users are left to the caller.
  [[nodiscard]] BundleRecord record_of(const std::string& name) const;

  /// Makes a storage of the manifest and the pieces, and binds the bundle's name to it.
  Storage& add(const BundleRecord& bundle, std::vector<Descriptor> descriptors);

  /// Adds a remembered name, parked, unless the name exists.
  void recall(const BundleRecord& bundle);

  /// Gives the bundle's name to `storage`, as a new generation unless it has it already.
  void bind(const BundleRecord& bundle, Storage& storage);
  void drop(const std::string& name);

  /// Notes that the storage's files are at the first of `locations`.
  void note_location(Storage& storage, const std::vector<std::string>& locations);

  /// Frees the memory of a storage that has no users, and fills it again.
  void park(Storage& storage);
  void wake(Storage& storage, const StorageRecord& record, std::vector<Descriptor> descriptors);

  /// Takes the descriptors of an awaited storage, or gives them up so that it is awaited again.
  void take_over(Storage& storage, std::vector<Descriptor> descriptors);
  void await_again(Storage& storage);

  /// Records memory that lost its last name under an earlier keeper. Give it a user at once.
  Storage& add_dropped(const BundleRecord& bundle);

  /// Removing the last user of a dropped storage destroys it.
  void add_user(Storage& storage, Session& user);
  void remove_user(Storage& storage, Session& user);

  /// The users whose storages have been dropped since the last call.
  std::set<Session*> take_users_to_notify();

  /// Forgets the awaited names whose last holder has gone.
  void forget_abandoned();

  /// Writes to the ledger the names that it could not take before, or all of them.
  void save_unsaved();
  void save_all();

 private:
  Storage& insert(StorageRecord record);
  [[nodiscard]] SharedDescriptors with_token(std::uint64_t id,
                                             std::vector<Descriptor> descriptors) const;
  void set_models(const std::string& name, std::set<std::string> models);
  void take_name_from(Storage& storage, const BundleRecord& held);
  bool save(const std::string& name);
  void save_names_of(const Storage& storage);

  /// Runs `edit` and brings the indexes up to date. A storage with no name or user is destroyed.
  template <class Edit>
  void change(Storage& storage, Edit edit);
  void index(Storage& storage);
  void unindex(Storage& storage);

  const Ledger& ledger_;
  std::map<std::string, Entry> entries_;
  std::unordered_map<std::uint64_t, std::unique_ptr<Storage>> by_id_;
  std::unordered_map<std::string, std::set<Storage*>> by_content_;
  std::set<std::pair<std::string, std::string>> default_names_;  // Each model's key, and a name.
  std::set<Storage*> awaited_;
  std::set<Storage*> dropped_;
  std::set<Storage*> unused_;
  GpuBytes gpu_bytes_;
  std::set<Session*> users_to_notify_;
  std::set<std::string> unsaved_;
};

}  // namespace vramp::detail
