#include "keeper/naming.hpp"

#include <algorithm>

#include "base/text.hpp"

namespace vramp::detail {

// A name that the user chose is never taken over: it may hold the last copy of those weights.
void choose_name(const Catalog& catalog, BundleRecord& wanted) {
  const Storage* const same = catalog.storage_like(wanted.storage);
  const std::set<std::string> earlier = catalog.default_names_like(wanted);
  wanted.has_default_name = true;
  if (!earlier.empty()) {
    const auto has_it = [&](const std::string& name) {
      return catalog.storage_named(name) == same;
    };
    const auto current = std::ranges::find_if(earlier, has_it);
    wanted.name = current != earlier.end() ? *current : *earlier.begin();
  } else if (same != nullptr) {
    wanted.name = *same->names.begin();
    wanted.has_default_name = false;
  } else {
    const std::string stem = wanted.name;
    for (int number = 2; catalog.entries().contains(wanted.name); ++number)
      wanted.name = text("{}-{}", stem, number);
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
