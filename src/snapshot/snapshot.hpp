#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/backend.hpp"
#include "device/codec.hpp"
#include "device/fingerprint.hpp"
#include "snapshot/copy_store.hpp"
#include "snapshot/file_references.hpp"
#include "snapshot/savings.hpp"
#include "transfer/plan.hpp"

namespace vramp::detail {

/// What some ranges of a device's memory held: a table that says for each where its bytes are. They
/// are in the files that they came from, or in a copy in host memory or in a folder. A range that
/// is not in the table was all zero. Tags and processes both park into one. Its room is used again,
/// and goes back at destruction. Callers serialize all but get() and put(), through which the
/// pipeline moves the bytes.
///
/// To save, call refresh() once with all ranges. Then, for any of them at a time, call survey() and
/// plan_save(), download what that returns, and commit(). A failure loses nothing that was
/// committed, and the same calls can be made again.
class Snapshot final : public HostBytes {
 public:
  struct Range {
    std::span<std::byte> device;
    std::optional<Fingerprint> fingerprint{};
  };

  /// What it takes to save a range, the cheapest first.
  enum class Cost : std::uint8_t { zero, unchanged, compared_with_file, copied };

  using Ranges = std::span<const std::span<std::byte>>;
  using Download = std::function<void(HostBytes&, std::span<const CopyRange>)>;

  /// Gives a Packing for each of the ranges that start there.
  using Measure = std::function<std::vector<Packing>(std::span<std::byte* const>)>;

  /// Makes these the table's ranges. A fingerprint spares a range that is all zero, or that is as
  /// it was at the last save.
  void refresh(std::span<const Range> ranges, SavePurpose purpose = SavePurpose::parking);

  [[nodiscard]] Cost cost_of(std::span<std::byte> range) const;

  /// Works out which bytes of `ranges` can stay in their files, and calls `download` for those that
  /// have to be compared. With `measure`, ranges that no file has a part of may be packed. Returns
  /// the room that all copies will take once `ranges` are saved.
  std::uint64_t survey(Ranges ranges, const Download& download, const Measure& measure = {});

  /// Makes room, and returns what has to be downloaded, in the order of the ranges.
  std::vector<CopyRange> plan_save(Ranges ranges, const CopyPlace& where);

  /// Once it returns, the originals of `ranges` can go.
  void commit(Ranges ranges);

  struct Restoration {
    std::vector<std::span<std::byte>> zeros;
    std::vector<CopyRange> uploads;  ///< Those that are packed have to be unpacked afterwards.
  };

  /// What brings back `ranges`, which are sorted.
  [[nodiscard]] Restoration plan_restore(Ranges ranges) const;

  /// Where another process could find the bytes of an upload that plan_restore() has given.
  [[nodiscard]] SourcePlace locate(std::uint64_t offset) const;

  /// Whether matches() can tell if the range has its saved bytes again.
  [[nodiscard]] bool has_fingerprint(std::span<std::byte> range) const;
  [[nodiscard]] bool matches(std::span<std::byte> range, const Fingerprint& found) const;

  /// After either of these, nothing can be restored until the next save. The table stays, so that
  /// save need not compare with a file again unless the file or the memory has changed.
  void close_files() noexcept;
  void drop_copy() noexcept;

  [[nodiscard]] bool has_packed_ranges() const;
  [[nodiscard]] const CopyStore& copies() const noexcept { return copies_; }

  /// Of the ranges that have been committed since refresh().
  [[nodiscard]] const Savings& savings() const noexcept { return savings_; }

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  struct Piece {
    std::span<std::byte> device;
    std::optional<std::uint64_t> offset{};  ///< Nothing while it needs a copy and has no place.
    bool is_saved = false;                  ///< Whether its bytes are at that offset.
    Packing packing{};

    [[nodiscard]] std::size_t room() const { return packed_end_of(device, packing).size(); }
    [[nodiscard]] CopyRange transfer() const {
      return {packed_end_of(device, packing), offset.value_or(0), false, packing};
    }

    [[nodiscard]] bool is_in_file() const noexcept {
      return offset >= FileReferences::kFirstOffset;
    }
  };

  struct Entry {
    std::optional<Fingerprint> fingerprint;
    std::vector<Piece> pieces{};  ///< They cover the range, in order. Empty until it is surveyed.
  };

  [[nodiscard]] bool can_keep_pieces(const Entry& entry);
  void discard_pieces(Entry& entry);
  void cut_into_pieces(Ranges ranges, const Download& download);
  void choose_packings(Ranges ranges, const Measure& measure);
  std::vector<Piece*> pieces_of(Ranges ranges);

  std::map<std::byte*, Entry> entries_;
  FileReferences references_;
  CopyStore copies_;
  bool has_commits_ = false;  // Since refresh().
  Savings savings_;
};

}  // namespace vramp::detail
