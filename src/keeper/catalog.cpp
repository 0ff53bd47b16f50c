#include "keeper/catalog.hpp"

#include <algorithm>
#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/text.hpp"
#include "model/folder.hpp"

namespace vramp::detail {
namespace {

std::string content_key(const StorageRecord& record) {
  return record.device_uuid + ' ' + record.content;
}

/// A link that now leads to newer weights still names the same model, and so does another path to
/// the same folder. So both the path as it was given and the real one count.
std::set<std::string> model_keys(const BundleRecord& bundle) {
  const Reading& reading = bundle.storage.reading;
  const auto key = [&](const std::string& path) {
    return text("{} {} {} {} {}", bundle.storage.device_uuid, reading.variant, reading.dtype,
                reading.form, model_of(path).native());
  };
  std::set<std::string> keys{key(bundle.source)};
  if (!bundle.storage.locations.empty()) keys.insert(key(bundle.storage.locations.front()));
  return keys;
}

std::uint64_t new_storage_id() { return unpredictable_number() | 1U; }

}  // namespace

GpuBytes Storage::gpu_bytes() const {
  GpuBytes bytes;
  if (record.device_uuid == "host") return bytes;
  for (const std::uint64_t piece : record.piece_sizes) {
    // The cap keeps the sum over all storages from overflowing, whatever a client claims.
    std::int64_t& sum = bytes[record.device_uuid];
    sum += static_cast<std::int64_t>(std::min<std::uint64_t>(piece, kLargestSize));
    sum = std::min(sum, kLargestSize / 16);
  }
  return bytes;
}

Catalog::Catalog(const Ledger& ledger) : ledger_(ledger) {
  for (const BundleRecord& bundle : ledger.recover()) {
    Storage* storage = storage_with_id(bundle.storage.id);
    if (storage == nullptr) storage = &insert(bundle.storage);
    entries_[bundle.name] = {bundle.source, bundle.generation, storage};
    if (bundle.has_default_name) set_models(bundle.name, model_keys(bundle));
    storage->is_inherited = true;
    change(*storage, [&] { storage->names.insert(bundle.name); });
  }
  forget_abandoned();
}

Storage* Catalog::storage_named(const std::string& name) const {
  const auto found = entries_.find(name);
  return found != entries_.end() ? found->second.storage : nullptr;
}

Storage* Catalog::storage_like(const StorageRecord& wanted) const {
  const auto found = by_content_.find(content_key(wanted));
  if (found == by_content_.end()) return nullptr;
  return *std::ranges::min_element(found->second, {}, &Storage::is_awaited);
}

Storage* Catalog::storage_with_id(std::uint64_t id) const {
  const auto found = by_id_.find(id);
  return found != by_id_.end() ? found->second.get() : nullptr;
}

std::set<std::string> Catalog::default_names_like(const BundleRecord& wanted) const {
  std::set<std::string> names;
  for (const std::string& key : model_keys(wanted)) {
    for (auto named = default_names_.lower_bound({key, ""});
         named != default_names_.end() && named->first == key; ++named)
      names.insert(named->second);
  }
  return names;
}

BundleRecord Catalog::record_of(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  return {name, entry.source,         entry.generation, 0, entry.storage->record,
          {},   !entry.models.empty()};
}

Storage& Catalog::add(const BundleRecord& bundle, std::vector<Descriptor> descriptors) {
  StorageRecord record = bundle.storage;
  record.id = new_storage_id();
  record.is_parked = false;
  SharedDescriptors held = with_token(record.id, std::move(descriptors));
  Storage& storage = insert(std::move(record));
  storage.descriptors = std::move(held);
  bind(bundle, storage);
  return storage;
}

void Catalog::recall(const BundleRecord& bundle) {
  if (entries_.contains(bundle.name)) return;
  Storage* storage = storage_like(bundle.storage);
  if (storage == nullptr) {
    StorageRecord record = bundle.storage;
    record.id = new_storage_id();
    record.is_parked = true;
    storage = &insert(std::move(record));
  }
  bind(bundle, *storage);
}

void Catalog::bind(const BundleRecord& bundle, Storage& storage) {
  const std::string& name = bundle.name;
  const std::string& source = bundle.source;
  Entry& entry = entries_[name];
  const BundleRecord replaced = entry.storage != nullptr ? record_of(name) : BundleRecord();
  // A default name stays one when its model is moved to a folder of another name.
  const bool is_default =
      bundle.has_default_name || (entry.storage == &storage && !entry.models.empty());
  set_models(name, is_default ? model_keys(bundle) : std::set<std::string>());
  entry.source = source;
  if (entry.storage == &storage) {
    if (replaced.source != source) save(name);
    return;
  }
  ++entry.generation;
  Storage* const earlier = std::exchange(entry.storage, &storage);
  change(storage, [&] { storage.names.insert(name); });
  // It is better to forget a name than to bring back weights that were replaced.
  if (!save(name)) ledger_.erase(name);
  log(text("{} is generation {}: {} on {}, from {}", quote(name), entry.generation,
           human_bytes(storage.record.bytes), storage.record.device_uuid, quote(source)));
  if (earlier != nullptr) take_name_from(*earlier, replaced);
}

void Catalog::drop(const std::string& name) {
  const BundleRecord held = record_of(name);
  set_models(name, {});
  Storage& storage = *entries_.extract(name).mapped().storage;
  unsaved_.erase(held.name);
  ledger_.erase(held.name);  // Freeing takes a while, so the ledger goes first.
  log(text("{} is dropped", quote(held.name)));
  take_name_from(storage, held);
}

void Catalog::set_models(const std::string& name, std::set<std::string> models) {
  Entry& entry = entries_.at(name);
  for (const std::string& key : entry.models) default_names_.erase({key, name});
  entry.models = std::move(models);
  for (const std::string& key : entry.models) default_names_.insert({key, name});
}

void Catalog::take_name_from(Storage& storage, const BundleRecord& held) {
  change(storage, [&] {
    storage.names.erase(held.name);
    if (!storage.is_dropped()) return;
    ledger_.erase_token(storage.record.id);
    storage.last_name = held;
    storage.descriptors.reset();
    users_to_notify_.insert(storage.users.begin(), storage.users.end());
  });
}

void Catalog::note_location(Storage& storage, const std::vector<std::string>& locations) {
  std::vector<std::string>& known = storage.record.locations;
  if (locations.empty() || (!known.empty() && known.front() == locations.front())) return;
  std::erase(known, locations.front());
  known.insert(known.begin(), locations.front());
  // Every reply repeats them, and has to fit in a packet.
  std::size_t bytes = 0;
  const auto is_too_much = [&](const std::string& location) {
    bytes += location.size() + sizeof(std::uint32_t);
    return bytes > kLocationsLimit;
  };
  known.erase(std::ranges::find_if(known, is_too_much), known.end());
  save_names_of(storage);
}

void Catalog::park(Storage& storage) {
  change(storage, [&] {
    storage.record.is_parked = true;
    save_names_of(storage);
    ledger_.erase_token(storage.record.id);
    storage.descriptors.reset();
  });
}

// The new memory gets a new id, so that nobody takes it for what they have mapped of the old.
void Catalog::wake(Storage& storage, const StorageRecord& record,
                   std::vector<Descriptor> descriptors) {
  const std::uint64_t id = new_storage_id();
  SharedDescriptors held = with_token(id, std::move(descriptors));
  auto node = by_id_.extract(storage.record.id);
  node.key() = id;
  by_id_.insert(std::move(node));
  change(storage, [&] {
    storage.record.id = id;
    storage.record.piece_sizes = record.piece_sizes;
    storage.record.is_parked = false;
    storage.descriptors = std::move(held);
    storage.is_inherited = false;
    storage.last_used = Deadline::Clock::now();
  });
  save_names_of(storage);
  log(text("{} is awake", quote(*storage.names.begin())));
}

void Catalog::take_over(Storage& storage, std::vector<Descriptor> descriptors) {
  change(storage, [&] {
    storage.descriptors = std::make_shared<std::vector<Descriptor>>(std::move(descriptors));
  });
}

void Catalog::await_again(Storage& storage) {
  change(storage, [&] { storage.descriptors.reset(); });
}

Storage& Catalog::add_dropped(const BundleRecord& bundle) {
  Storage& storage = insert(bundle.storage);
  storage.last_name = bundle;
  return storage;
}

void Catalog::add_user(Storage& storage, Session& user) {
  change(storage, [&] { storage.users.insert(&user); });
}

void Catalog::remove_user(Storage& storage, Session& user) {
  users_to_notify_.erase(&user);
  storage.last_used = Deadline::Clock::now();
  change(storage, [&] { storage.users.erase(&user); });
}

std::set<Session*> Catalog::take_users_to_notify() { return std::exchange(users_to_notify_, {}); }

void Catalog::forget_abandoned() {
  std::vector<std::string> abandoned;
  for (const Storage* storage : awaited_) {
    if (!ledger_.is_held(storage->record.id))
      abandoned.insert(abandoned.end(), storage->names.begin(), storage->names.end());
  }
  for (const std::string& name : abandoned) {
    log(text("{} is gone: no process that held it outlived the last keeper", quote(name)));
    drop(name);
  }
}

void Catalog::save_unsaved() {
  // While the disk is full, the first failure shows that there is no use in trying the rest.
  for (bool has_room = true; has_room && !unsaved_.empty();)
    has_room = save(std::string(*unsaved_.begin()));
}

void Catalog::save_all() {
  for (const auto& [name, entry] : entries_) save(name);
}

Storage& Catalog::insert(StorageRecord record) {
  const std::uint64_t id = record.id;
  Storage& storage = *(by_id_[id] = std::make_unique<Storage>(Storage{std::move(record)}));
  index(storage);
  return storage;
}

SharedDescriptors Catalog::with_token(std::uint64_t id, std::vector<Descriptor> descriptors) const {
  descriptors.insert(descriptors.begin(), ledger_.issue_token(id));
  return std::make_shared<std::vector<Descriptor>>(std::move(descriptors));
}

bool Catalog::save(const std::string& name) {
  try {
    ledger_.write(record_of(name));
    unsaved_.erase(name);
    return true;
  } catch (const Error& error) {
    if (unsaved_.insert(name).second)
      log(text("{} may not survive this keeper's death: {}", quote(name), cause_of(error)));
    return false;
  }
}

void Catalog::save_names_of(const Storage& storage) {
  for (const std::string& name : storage.names) save(name);
}

template <class Edit>
void Catalog::change(Storage& storage, Edit edit) {
  unindex(storage);
  edit();
  if (storage.is_dropped() && storage.users.empty()) {
    by_id_.erase(std::uint64_t{storage.record.id});
  } else {
    index(storage);
  }
}

void Catalog::index(Storage& storage) {
  if (storage.is_dropped()) {
    dropped_.insert(&storage);
  } else {
    by_content_[content_key(storage.record)].insert(&storage);
  }
  if (storage.is_awaited()) awaited_.insert(&storage);
  if (storage.is_parked()) return;
  const GpuBytes bytes = storage.gpu_bytes();
  add_to(gpu_bytes_, bytes);
  if (!bytes.empty() && storage.descriptors && storage.users.empty() &&
      storage.record.traits.kind == Kind::bundle && !storage.record.locations.empty())
    unused_.insert(&storage);
}

void Catalog::unindex(Storage& storage) {
  dropped_.erase(&storage);
  awaited_.erase(&storage);
  unused_.erase(&storage);
  if (!storage.is_parked()) add_to(gpu_bytes_, storage.gpu_bytes(), -1);
  const auto twins = by_content_.find(content_key(storage.record));
  if (twins == by_content_.end()) return;
  twins->second.erase(&storage);
  if (twins->second.empty()) by_content_.erase(twins);
}

}  // namespace vramp::detail
