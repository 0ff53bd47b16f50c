#include "keeper/catalog.hpp"

#include <algorithm>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "model/open_checkpoint.hpp"

namespace vramp::detail {

Catalog::Catalog(const Ledger& ledger) : ledger_(ledger) {
  for (BundleRecord& bundle : ledger.read()) {
    auto storage = storage_with_id(bundle.storage.id);
    if (!storage) storage = std::make_shared<Storage>(Storage{std::move(bundle.storage), {}, true});
    entries_[bundle.name] = {std::move(bundle.source), bundle.generation, std::move(storage)};
  }
  forget_abandoned();
  save();
}

std::shared_ptr<Storage> Catalog::storage_like(const StorageRecord& wanted) const {
  std::shared_ptr<Storage> best;
  for (const auto& [name, entry] : entries_) {
    if (!same_content(entry.storage->record, wanted)) continue;
    if (!best || best->is_awaited()) best = entry.storage;
  }
  return best;
}

std::shared_ptr<Storage> Catalog::storage_with_id(std::uint64_t id) const {
  for (const auto& [name, entry] : entries_) {
    if (entry.storage->record.id == id) return entry.storage;
  }
  return nullptr;
}

bool Catalog::awaits_any() const {
  return std::any_of(entries_.begin(), entries_.end(),
                     [](const auto& named) { return named.second.storage->is_awaited(); });
}

std::shared_ptr<Storage> Catalog::make_storage(StorageRecord record,
                                               std::vector<Descriptor> descriptors) const {
  record.id = Ledger::new_storage_id();
  record.is_parked = 0;
  descriptors.insert(descriptors.begin(), ledger_.issue_token(record.id));
  return std::make_shared<Storage>(Storage{std::move(record), std::move(descriptors)});
}

void Catalog::bind(const std::string& name, const std::string& source,
                   std::shared_ptr<Storage> storage) {
  Entry& entry = entries_[name];
  if (entry.storage == storage) return;
  entry = {source, entry.generation + 1, std::move(storage)};
  save();
  log(text("{} is generation {}: {} on {}, from {}", quote(name), entry.generation,
           human_bytes(entry.storage->record.bytes), entry.storage->record.device_uuid,
           quote(source)));
}

void Catalog::drop(const std::string& name) {
  const auto dropped = entries_.extract(name);  // Freeing takes a while, so the ledger goes first.
  save();
  log(text("{} is dropped", quote(name)));
}

bool Catalog::park(Storage& storage) {
  // Waking goes by the source of whichever name is used.
  storage.has_lost_its_source = std::ranges::any_of(entries_, [&](const auto& named) {
    const Entry& entry = named.second;
    if (entry.storage.get() != &storage) return false;
    std::string found;
    failure_of([&] { found = OpenCheckpoint::open(entry.source).fingerprint(); });
    return found != storage.record.content;
  });
  if (storage.has_lost_its_source) return false;
  storage.record.is_parked = 1;
  save();
  storage.descriptors.clear();
  return true;
}

void Catalog::forget_abandoned() {
  const auto forgotten = std::erase_if(entries_, [&](const auto& named) {
    const Storage& storage = *named.second.storage;
    if (!storage.is_awaited() || ledger_.is_held(storage.record.id)) return false;
    log(text("{} is gone: no process that held it outlived the last keeper", quote(named.first)));
    return true;
  });
  if (forgotten > 0) save();
}

BundleRecord Catalog::record_of(const std::string& name) const {
  const Entry& entry = entries_.at(name);
  return {name, entry.source, entry.generation, 0, entry.storage->record};
}

void Catalog::save() const {
  std::vector<BundleRecord> bundles;
  bundles.reserve(entries_.size());
  for (const auto& [name, entry] : entries_) bundles.push_back(record_of(name));
  ledger_.write(bundles);
}

}  // namespace vramp::detail
