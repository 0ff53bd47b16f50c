#include "snapshot/origins.hpp"

#include <algorithm>
#include <map>

#include "base/lifetime.hpp"
#include "base/mutex.hpp"

namespace vramp::detail {
namespace {

std::byte* end_of(std::span<std::byte> range) { return range.data() + range.size(); }

Origin part_of(const Origin& whole, std::byte* from, std::byte* to) {
  return {{from, to},
          whole.path,
          whole.offset + static_cast<std::uint64_t>(from - whole.device.data())};
}

struct Origins {
  std::map<std::byte*, Origin> by_end;  // They do not overlap.

  void add(Origin origin) { by_end.emplace(end_of(origin.device), std::move(origin)); }

  void erase(std::span<std::byte> range) {
    for (auto next = by_end.upper_bound(range.data());
         next != by_end.end() && next->second.device.data() < end_of(range);) {
      const Origin old = std::move(by_end.extract(next++).mapped());
      if (old.device.data() < range.data()) add(part_of(old, old.device.data(), range.data()));
      if (end_of(old.device) > end_of(range)) add(part_of(old, end_of(range), end_of(old.device)));
    }
  }
};

}  // namespace

void note_origin(Origin origin) {
  process_local<Guarded<Origins>>().with([&](Origins& origins) {
    origins.erase(origin.device);
    origins.add(std::move(origin));
  });
}

void forget_origins(std::span<std::byte> device) {
  process_local<Guarded<Origins>>().with([&](Origins& origins) { origins.erase(device); });
}

std::vector<Origin> origins_within(std::span<std::byte> device) {
  return process_local<Guarded<Origins>>().with([&](const Origins& origins) {
    std::vector<Origin> found;
    for (auto next = origins.by_end.upper_bound(device.data());
         next != origins.by_end.end() && next->second.device.data() < end_of(device); ++next) {
      const Origin& whole = next->second;
      found.push_back(part_of(whole, std::max(whole.device.data(), device.data()),
                              std::min(next->first, end_of(device))));
    }
    return found;
  });
}

}  // namespace vramp::detail
