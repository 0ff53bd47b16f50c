#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "device/backend.hpp"
#include "device/fingerprint.hpp"
#include "snapshot/file_references.hpp"
#include "snapshot/parked_bytes.hpp"
#include "snapshot/savings.hpp"
#include "transfer/plan.hpp"

namespace vramp::detail {

/// What some ranges of a device's memory held: a table that says for each where its bytes are. They
/// are in the files that they came from, or in a copy in host memory or in a folder. A range that
/// is not in the table was all zero. Tags and processes both park into one. Its room is used again,
/// and goes back at destruction. Callers serialize all but get() and put(), through which the
/// pipeline moves the bytes.
///
/// To save, call survey() and plan_save(), download what that returns, and commit(). If any of that
/// fails, destroy the object.
class Snapshot final : public HostBytes {
 public:
  struct Range {
    std::span<std::byte> device;
    std::optional<Fingerprint> fingerprint{};
  };

  using Download = std::function<void(HostBytes&, std::span<const CopyRange>)>;

  /// Makes these the table's ranges, and returns how many of their bytes need a copy. A fingerprint
  /// spares a range that is all zero, or that is as it was at the last save. `download` is called
  /// for bytes that have to be compared with their files.
  std::uint64_t survey(std::span<const Range> ranges, const Download& download);

  /// Makes room in `folder`, or in host memory if that is empty. Returns what has to be downloaded,
  /// in the order of the ranges.
  std::vector<CopyRange> plan_save(const std::filesystem::path& folder);

  /// Once it returns, the originals can go.
  void commit();

  /// Begins to restore `ranges`, which are sorted. It queues the zeros on `stream`, and returns the
  /// uploads for the rest.
  [[nodiscard]] std::vector<CopyRange> begin_restoring(std::span<const std::span<std::byte>> ranges,
                                                       BackendStream& stream) const;

  /// After either of these, nothing can be restored until the next save. The table stays, so that
  /// save need not compare with a file again unless the file or the memory has changed.
  void close_files() noexcept;
  void drop_copy() noexcept;

  [[nodiscard]] std::uint64_t room() const noexcept { return end_; }
  [[nodiscard]] const std::filesystem::path& folder() const noexcept { return folder_; }
  [[nodiscard]] const Savings& savings() const noexcept { return savings_; }

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  struct Piece {
    std::span<std::byte> device;
    std::optional<std::uint64_t> offset{};  ///< Nothing while it needs a copy and has none.

    [[nodiscard]] bool is_in_file() const noexcept {
      return offset >= FileReferences::kFirstOffset;
    }
  };

  struct Entry {
    std::optional<Fingerprint> fingerprint;
    std::vector<Piece> pieces;  ///< They cover the range, in order.
  };

  [[nodiscard]] bool is_current(const Entry& entry, const Range& range);
  void discard(const Entry& entry);
  void add_entries(std::span<const Range> ranges, const Download& download);

  std::filesystem::path folder_;
  std::map<std::byte*, Entry> entries_;
  std::vector<std::byte*> order_;  // Of the entries, as survey() got them.
  FileReferences references_;
  std::map<std::uint64_t, std::unique_ptr<ParkedBytes>> stores_;  // By their first offset.
  std::set<std::pair<std::size_t, std::uint64_t>> vacant_;        // Sizes and offsets.
  std::uint64_t end_ = 0;                                         // Of the last store.
  Savings savings_;
};

}  // namespace vramp::detail
