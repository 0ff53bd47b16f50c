#include "snapshot/snapshot.hpp"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace vramp::detail {

// A piece that was copied because its file could not be relied on gets another chance.
bool Snapshot::can_keep_pieces(const Entry& entry) {
  return std::ranges::all_of(entry.pieces, [&](const Piece& piece) {
    if (piece.is_in_file()) return references_.is_reliable(*piece.offset);
    return std::ranges::none_of(origins_within(piece.device), [&](const Origin& origin) {
      return references_.can_rely_on(origin.path);
    });
  });
}

void Snapshot::discard_pieces(Entry& entry) {
  for (const Piece& piece : std::exchange(entry.pieces, {})) {
    if (!piece.offset) continue;
    if (piece.is_in_file()) {
      references_.remove(*piece.offset);
    } else {
      copies_.vacate(*piece.offset);
    }
  }
}

void Snapshot::refresh(std::span<const Range> ranges, SavePurpose purpose) {
  references_.reopen_files(purpose);
  has_commits_ = false;
  savings_ = {};
  auto earlier = std::exchange(entries_, {});
  for (const Range& range : ranges) {
    if (range.fingerprint && range.fingerprint->any_bit == 0) continue;
    const auto found = earlier.find(range.device.data());
    if (found != earlier.end() && range.fingerprint &&
        found->second.fingerprint == range.fingerprint && can_keep_pieces(found->second)) {
      entries_.insert(earlier.extract(found));
    } else {
      entries_[range.device.data()] = {range.fingerprint};
    }
  }
  for (auto& [address, outdated] : earlier) discard_pieces(outdated);
}

Snapshot::Cost Snapshot::cost_of(std::span<std::byte> range) const {
  const auto entry = entries_.find(range.data());
  if (entry == entries_.end()) return Cost::zero;
  const std::vector<Piece>& pieces = entry->second.pieces;
  if (!pieces.empty())
    return std::ranges::all_of(pieces, &Piece::is_saved) ? Cost::unchanged : Cost::copied;
  return origins_within(range).empty() ? Cost::copied : Cost::compared_with_file;
}

void Snapshot::cut_into_pieces(Ranges ranges, const Download& download) {
  std::vector<CopyRange> candidates;
  std::vector<std::size_t> ends;  // Of each range's candidates.
  try {
    for (const std::span<std::byte> range : ranges) {
      for (const Origin& origin : origins_within(range)) {
        if (const auto offset = references_.add(origin))
          candidates.push_back({origin.device, *offset});
      }
      ends.push_back(candidates.size());
    }
    if (!candidates.empty()) download(references_, candidates);
  } catch (...) {
    for (const CopyRange& candidate : candidates) references_.remove(candidate.offset);
    throw;
  }

  for (std::size_t i = 0, next = 0; i < ranges.size(); ++i) {
    std::vector<Piece> pieces;
    std::span<std::byte> rest = ranges[i];
    for (; next < ends[i]; ++next) {
      const CopyRange& candidate = candidates[next];
      if (!references_.confirm(candidate.offset)) {
        forget_origins(candidate.device);
        continue;
      }
      const auto gap = static_cast<std::size_t>(candidate.device.data() - rest.data());
      if (gap > 0) pieces.push_back({rest.first(gap)});
      pieces.push_back({candidate.device, candidate.offset, true});
      rest = rest.subspan(gap + candidate.device.size());
    }
    if (!rest.empty()) pieces.push_back({rest});
    entries_.at(ranges[i].data()).pieces = std::move(pieces);
  }
}

void Snapshot::choose_packings(Ranges ranges, const Measure& measure) {
  std::vector<std::byte*> whole;
  for (const std::span<std::byte> range : ranges) {
    const std::vector<Piece>& pieces = entries_.at(range.data()).pieces;
    if (pieces.size() == 1 && !pieces.front().is_in_file()) whole.push_back(range.data());
  }
  if (whole.empty()) return;
  const std::vector<Packing> packings = measure(whole);
  for (std::size_t i = 0; i < whole.size(); ++i)
    entries_.at(whole[i]).pieces.front().packing = packings[i];
}

std::vector<Snapshot::Piece*> Snapshot::pieces_of(Ranges ranges) {
  std::vector<Piece*> pieces;
  for (const std::span<std::byte> range : ranges) {
    const auto entry = entries_.find(range.data());
    if (entry == entries_.end()) continue;
    if (entry->second.pieces.empty()) throw std::logic_error("a range has not been surveyed");
    for (Piece& piece : entry->second.pieces) pieces.push_back(&piece);
  }
  return pieces;
}

std::uint64_t Snapshot::survey(Ranges ranges, const Download& download, const Measure& measure) {
  references_.check_files();  // A process may have been partly parked for hours since refresh().
  std::vector<std::span<std::byte>> uncut;
  for (const std::span<std::byte> range : ranges) {
    const auto entry = entries_.find(range.data());
    if (entry == entries_.end()) continue;
    if (!can_keep_pieces(entry->second)) discard_pieces(entry->second);
    if (entry->second.pieces.empty()) uncut.push_back(range);
  }
  cut_into_pieces(uncut, download);
  if (measure) choose_packings(uncut, measure);
  references_.close_unused_files();
  savings_.why_copied = references_.trouble();

  std::uint64_t room = 0;
  for (const Piece* piece : pieces_of(ranges)) room += piece->offset ? 0 : piece->room();
  for (const auto& [address, entry] : entries_) {
    for (const Piece& piece : entry.pieces)
      room += piece.offset && !piece.is_in_file() ? piece.room() : 0;
  }
  return room;
}

std::vector<CopyRange> Snapshot::plan_save(Ranges ranges, const CopyPlace& where) {
  // After a commit, a copy may be the only one of its bytes, so it stays where it is.
  if (!has_commits_ && !copies_.is_all_in(where.folder)) drop_copy();
  const std::vector<Piece*> pieces = pieces_of(ranges);
  std::vector<std::size_t> sizes;
  for (const Piece* piece : pieces) {
    if (!piece->offset) sizes.push_back(piece->room());
  }
  const std::vector<std::uint64_t> places = copies_.take_places(sizes, where);
  std::vector<CopyRange> downloads;
  for (std::size_t next = 0; Piece* piece : pieces) {
    if (!piece->offset) piece->offset = places[next++];
    if (!piece->is_saved) downloads.push_back(piece->transfer());
  }
  return downloads;
}

void Snapshot::commit(Ranges ranges) {
  const std::vector<Piece*> pieces = pieces_of(ranges);
  if (!std::ranges::all_of(pieces, &Piece::is_saved)) copies_.commit();
  has_commits_ = true;
  for (Piece* piece : pieces) {
    piece->is_saved = true;
    if (piece->is_in_file()) savings_.file_bytes += piece->device.size();
  }
  for (const std::span<std::byte> range : ranges) {
    if (!entries_.contains(range.data())) savings_.zero_bytes += range.size();
  }
}

Snapshot::Restoration Snapshot::plan_restore(Ranges ranges) const {
  Restoration restoration;
  auto& [zeros, uploads] = restoration;
  for (const std::span<std::byte> range : ranges) {
    if (const auto entry = entries_.find(range.data()); entry != entries_.end()) {
      if (cost_of(range) != Cost::unchanged)
        throw std::logic_error("a snapshot is restored without its copy");
      for (const Piece& piece : entry->second.pieces) uploads.push_back(piece.transfer());
    } else if (!zeros.empty() && zeros.back().data() + zeros.back().size() == range.data()) {
      zeros.back() = {zeros.back().data(), zeros.back().size() + range.size()};
    } else {
      zeros.push_back(range);
    }
  }
  return restoration;
}

SourcePlace Snapshot::locate(std::uint64_t offset) const {
  return offset >= FileReferences::kFirstOffset ? references_.locate(offset)
                                                : copies_.locate(offset);
}

bool Snapshot::has_fingerprint(std::span<std::byte> range) const {
  const auto entry = entries_.find(range.data());
  return entry == entries_.end() || entry->second.fingerprint;
}

bool Snapshot::matches(std::span<std::byte> range, const Fingerprint& found) const {
  const auto entry = entries_.find(range.data());
  return entry == entries_.end() ? found.any_bit == 0 : entry->second.fingerprint == found;
}

bool Snapshot::has_packed_ranges() const {
  return std::ranges::any_of(entries_, [](const auto& entry) {
    return !entry.second.pieces.empty() && entry.second.pieces.front().packing;
  });
}

void Snapshot::close_files() noexcept {
  references_.close_files();
  savings_.file_bytes = savings_.zero_bytes = 0;
}

void Snapshot::drop_copy() noexcept {
  for (auto& [address, entry] : entries_) {
    for (Piece& piece : entry.pieces) {
      if (!piece.is_in_file()) piece = {.device = piece.device, .packing = piece.packing};
    }
  }
  copies_.clear();
}

void Snapshot::get(std::uint64_t offset, std::span<std::byte> target) {
  if (offset >= FileReferences::kFirstOffset) {
    references_.get(offset, target);
  } else {
    copies_.get(offset, target);
  }
}

void Snapshot::put(std::uint64_t offset, std::span<const std::byte> source) {
  copies_.put(offset, source);
}

}  // namespace vramp::detail
