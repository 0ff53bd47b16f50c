#include "keeper/naming.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "model/folder.hpp"

namespace vramp::detail {
namespace {

/// A link that now leads to newer weights still names the same model, and so does another path to
/// the same folder. So both the path as it was given and the real ones count.
std::set<std::filesystem::path> models_of(const std::string& source, const StorageRecord& storage) {
  std::set<std::filesystem::path> models{model_of(source)};
  for (const std::string& location : storage.locations) models.insert(model_of(location));
  return models;
}

bool is_earlier_version(const Catalog::Entry& entry, const BundleRecord& wanted) {
  const StorageRecord& held = entry.storage->record;
  if (held.traits.kind != Kind::bundle || held.device_uuid != wanted.storage.device_uuid)
    return false;
  const auto models = models_of(wanted.source, wanted.storage);
  return std::ranges::any_of(models_of(entry.source, held),
                             [&](const auto& model) { return models.contains(model); });
}

}  // namespace

// A name that the user chose is never taken over: it may hold the last copy of those weights.
std::string choose_name(const Catalog& catalog, const BundleRecord& wanted) {
  const Storage* const same = catalog.storage_like(wanted.storage);
  for (int number = 1;; ++number) {
    std::string name = number == 1 ? wanted.name : text("{}-{}", wanted.name, number);
    const auto entry = catalog.entries().find(name);
    if (entry == catalog.entries().end()) return same != nullptr ? *same->names.begin() : name;
    if (entry->second.storage == same || is_earlier_version(entry->second, wanted)) return name;
  }
}

std::optional<Failure> obstacle_to_naming(const Catalog& catalog, const std::string& name) {
  const Storage* const holder = catalog.storage_named(name);
  if (holder == nullptr) {
    if (catalog.entries().size() < kMostNames) return std::nullopt;
    return Failure{Errc::refused, name,
                   text("the keeper has {} names, which is the most", kMostNames),
                   "`vramp drop` some."};
  }
  const Kind kind = holder->record.traits.kind;
  if (kind == Kind::bundle) return std::nullopt;
  return Failure{Errc::already_exists, name,
                 text("{} is the name of a shared {}", quote(name), to_string(kind)),
                 "Choose another name."};
}

}  // namespace vramp::detail
