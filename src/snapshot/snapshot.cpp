#include "snapshot/snapshot.hpp"

#include <utility>

namespace vramp::detail {

std::vector<CopyRange> Snapshot::plan_save(std::span<const Range> ranges) {
  auto earlier = std::exchange(copies_, {});
  std::vector<const Range*> changed;
  for (const Range& range : ranges) {
    if (range.fingerprint && range.fingerprint->any_bit == 0) continue;
    const auto found = earlier.find(range.device.data());
    if (range.fingerprint && found != earlier.end() &&
        found->second.fingerprint == range.fingerprint) {
      copies_.insert(earlier.extract(found));
    } else {
      changed.push_back(&range);
    }
  }
  for (const auto& [address, outdated] : earlier) vacant_.emplace(outdated.bytes, outdated.offset);

  // Places are given out in ascending order, so that neighbours stay neighbours.
  std::vector<CopyRange> downloads;
  std::uint64_t end = room_;
  for (const Range* range : changed) {
    const std::size_t bytes = range->device.size();
    const auto place = vacant_.lower_bound({bytes, 0});
    const std::uint64_t offset = place != vacant_.end() && place->first == bytes
                                     ? vacant_.extract(place).value().second
                                     : std::exchange(end, end + bytes);
    copies_[range->device.data()] = {offset, bytes, range->fingerprint};
    downloads.push_back({range->device, offset});
  }
  if (end > room_) {
    stores_.emplace(room_, folder_.empty() ? ParkedBytes::in_memory(end - room_)
                                           : ParkedBytes::in_folder(folder_, end - room_));
    room_ = end;
  }
  return downloads;
}

void Snapshot::commit() {
  for (const auto& [start, store] : stores_) store->commit();
}

std::vector<CopyRange> Snapshot::begin_restoring(std::span<const std::span<std::byte>> ranges,
                                                 BackendStream& stream) const {
  std::vector<CopyRange> uploads;
  std::vector<std::span<std::byte>> zeros;
  for (const std::span<std::byte> range : ranges) {
    if (const auto copy = copies_.find(range.data()); copy != copies_.end()) {
      uploads.push_back({range, copy->second.offset});
    } else if (!zeros.empty() && zeros.back().data() + zeros.back().size() == range.data()) {
      zeros.back() = {zeros.back().data(), zeros.back().size() + range.size()};
    } else {
      zeros.push_back(range);
    }
  }
  for (const std::span<std::byte> run : zeros) stream.fill(run.data(), std::byte{0}, run.size());
  return uploads;
}

void Snapshot::get(std::uint64_t offset, std::span<std::byte> target) {
  const auto& [start, store] = *std::prev(stores_.upper_bound(offset));
  store->get(offset - start, target);
}

void Snapshot::put(std::uint64_t offset, std::span<const std::byte> source) {
  const auto& [start, store] = *std::prev(stores_.upper_bound(offset));
  store->put(offset - start, source);
}

}  // namespace vramp::detail
