#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string_view>
#include <vector>

namespace vramp::detail {

/// For each of `items`, the position of the last one that has its `name`: its own, unless the name
/// comes again. One flat table and no allocation for each name, so that 100,000 stay in the cache.
template <class Item>
std::vector<std::uint32_t> last_namesakes(const std::vector<Item>& items) {
  constexpr auto kVacant = UINT32_MAX;
  std::vector<std::uint32_t> table(std::bit_ceil((2 * items.size()) + 1), kVacant);
  std::vector<std::size_t> hashes(items.size());
  std::vector<std::uint32_t> last(items.size());
  const std::size_t mask = table.size() - 1;
  for (std::size_t i = items.size(); i-- > 0;) {
    hashes[i] = std::hash<std::string_view>{}(items[i].name);
    std::size_t at = hashes[i] & mask;
    while (table[at] != kVacant &&
           (hashes[table[at]] != hashes[i] || items[table[at]].name != items[i].name)) {
      at = (at + 1) & mask;
    }
    if (table[at] == kVacant) table[at] = static_cast<std::uint32_t>(i);
    last[i] = table[at];
  }
  return last;
}

}  // namespace vramp::detail
