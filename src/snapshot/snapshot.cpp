#include "snapshot/snapshot.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace vramp::detail {

// A piece that was copied because its file could not be relied on gets another chance.
bool Snapshot::is_current(const Entry& entry, const Range& range) {
  return range.fingerprint && entry.fingerprint == range.fingerprint &&
         std::ranges::all_of(entry.pieces, [&](const Piece& piece) {
           if (piece.is_in_file()) return references_.has(*piece.offset);
           return std::ranges::none_of(origins_within(piece.device), [&](const Origin& origin) {
             return references_.can_rely_on(origin.path);
           });
         });
}

void Snapshot::discard(const Entry& entry) {
  for (const Piece& piece : entry.pieces) {
    if (!piece.offset) continue;
    if (piece.is_in_file()) {
      references_.remove(*piece.offset);
    } else {
      vacant_.emplace(piece.device.size(), *piece.offset);
    }
  }
}

void Snapshot::add_entries(std::span<const Range> ranges, const Download& download) {
  std::vector<CopyRange> candidates;
  std::vector<std::size_t> ends;  // Of each range's candidates.
  for (const Range& range : ranges) {
    for (const Origin& origin : origins_within(range.device)) {
      if (const auto offset = references_.add(origin))
        candidates.push_back({origin.device, *offset});
    }
    ends.push_back(candidates.size());
  }
  if (!candidates.empty()) download(references_, candidates);

  for (std::size_t i = 0, next = 0; i < ranges.size(); ++i) {
    Entry& entry = entries_[ranges[i].device.data()] = {ranges[i].fingerprint, {}};
    std::span<std::byte> rest = ranges[i].device;
    for (; next < ends[i]; ++next) {
      const CopyRange& candidate = candidates[next];
      if (!references_.confirm(candidate.offset)) {
        forget_origins(candidate.device);
        continue;
      }
      const auto gap = static_cast<std::size_t>(candidate.device.data() - rest.data());
      if (gap > 0) entry.pieces.push_back({rest.first(gap)});
      entry.pieces.push_back({candidate.device, candidate.offset});
      rest = rest.subspan(gap + candidate.device.size());
    }
    if (!rest.empty()) entry.pieces.push_back({rest});
  }
}

std::uint64_t Snapshot::survey(std::span<const Range> ranges, const Download& download) {
  references_.reopen_files();
  auto earlier = std::exchange(entries_, {});
  order_.clear();
  savings_ = {};
  std::vector<Range> changed;
  for (const Range& range : ranges) {
    if (range.fingerprint && range.fingerprint->any_bit == 0) {
      savings_.zero_bytes += range.device.size();
      continue;
    }
    order_.push_back(range.device.data());
    if (const auto found = earlier.find(range.device.data());
        found != earlier.end() && is_current(found->second, range)) {
      entries_.insert(earlier.extract(found));
    } else {
      changed.push_back(range);
    }
  }
  for (const auto& [address, outdated] : earlier) discard(outdated);
  add_entries(changed, download);
  references_.close_unused_files();

  savings_.why_copied = references_.trouble();
  std::uint64_t to_copy = 0;
  for (const auto& [address, entry] : entries_) {
    for (const Piece& piece : entry.pieces)
      (piece.is_in_file() ? savings_.file_bytes : to_copy) += piece.device.size();
  }
  return to_copy;
}

std::vector<CopyRange> Snapshot::plan_save(const std::filesystem::path& folder) {
  if (std::exchange(folder_, folder) != folder) drop_copy();
  // Places are given out in ascending order, so that neighbours stay neighbours.
  std::vector<CopyRange> downloads;
  // A store cuts its checksums where the pipeline cuts its parts, so it starts at such a cut.
  const std::uint64_t start = round_up(end_, kPartBytes);
  std::uint64_t end = start;
  for (std::byte* const address : order_) {
    for (Piece& piece : entries_.at(address).pieces) {
      if (piece.offset) continue;
      const std::size_t bytes = piece.device.size();
      const auto place = vacant_.lower_bound({bytes, 0});
      piece.offset = place != vacant_.end() && place->first == bytes
                         ? vacant_.extract(place).value().second
                         : std::exchange(end, end + bytes);
      downloads.push_back({piece.device, *piece.offset});
    }
  }
  if (end > start) {
    stores_.emplace(start, folder_.empty() ? ParkedBytes::in_memory(end - start)
                                           : ParkedBytes::in_folder(folder_, end - start));
    end_ = end;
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
    if (const auto entry = entries_.find(range.data()); entry != entries_.end()) {
      for (const Piece& piece : entry->second.pieces) {
        if (!piece.offset) throw std::logic_error("a snapshot is restored without its copy");
        uploads.push_back({piece.device, *piece.offset});
      }
    } else if (!zeros.empty() && zeros.back().data() + zeros.back().size() == range.data()) {
      zeros.back() = {zeros.back().data(), zeros.back().size() + range.size()};
    } else {
      zeros.push_back(range);
    }
  }
  for (const std::span<std::byte> run : zeros) stream.fill(run.data(), std::byte{0}, run.size());
  return uploads;
}

void Snapshot::close_files() noexcept {
  references_.close_files();
  savings_.file_bytes = savings_.zero_bytes = 0;
}

void Snapshot::drop_copy() noexcept {
  for (auto& [address, entry] : entries_) {
    for (Piece& piece : entry.pieces) {
      if (!piece.is_in_file()) piece.offset.reset();
    }
  }
  stores_.clear();
  vacant_.clear();
  end_ = 0;
}

void Snapshot::get(std::uint64_t offset, std::span<std::byte> target) {
  if (offset >= FileReferences::kFirstOffset) {
    references_.get(offset, target);
    return;
  }
  const auto& [start, store] = *std::prev(stores_.upper_bound(offset));
  store->get(offset - start, target);
}

void Snapshot::put(std::uint64_t offset, std::span<const std::byte> source) {
  const auto& [start, store] = *std::prev(stores_.upper_bound(offset));
  store->put(offset - start, source);
}

}  // namespace vramp::detail
