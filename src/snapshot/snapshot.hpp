#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "device/backend.hpp"
#include "device/fingerprint.hpp"
#include "snapshot/parked_bytes.hpp"
#include "transfer/plan.hpp"

namespace vramp::detail {

/// What some ranges of a device's memory held: a table that says for each where its copy is, in
/// host memory or in a folder. A range that is not in the table was all zero. Tags and processes
/// both park into one. Its room is used again, and goes back at destruction. Callers serialize all
/// but get() and put(), through which the pipeline moves the bytes.
class Snapshot final : public HostBytes {
 public:
  struct Range {
    std::span<std::byte> device;
    std::optional<Fingerprint> fingerprint{};
  };

  /// An empty `folder` means host memory.
  explicit Snapshot(std::filesystem::path folder = {}) : folder_(std::move(folder)) {}

  /// Makes these the table's ranges, and returns those that have to be downloaded. A fingerprint
  /// spares a range that is all zero, or whose copy is still the same. If this throws, or the
  /// download fails, destroy the object.
  std::vector<CopyRange> plan_save(std::span<const Range> ranges);

  /// Call it after that download. Once it returns, the originals can go.
  void commit();

  /// Begins to restore `ranges`, which are sorted. It queues the zeros on `stream`, and returns the
  /// uploads for the rest.
  [[nodiscard]] std::vector<CopyRange> begin_restoring(std::span<const std::span<std::byte>> ranges,
                                                       BackendStream& stream) const;

  [[nodiscard]] std::uint64_t room() const noexcept { return room_; }
  [[nodiscard]] const std::filesystem::path& folder() const noexcept { return folder_; }

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  struct Copy {
    std::uint64_t offset = 0;
    std::size_t bytes = 0;
    std::optional<Fingerprint> fingerprint;
  };

  std::filesystem::path folder_;
  std::map<std::byte*, Copy> copies_;
  std::map<std::uint64_t, std::unique_ptr<ParkedBytes>> stores_;  // By their first offset.
  std::set<std::pair<std::size_t, std::uint64_t>> vacant_;        // Sizes and offsets.
  std::uint64_t room_ = 0;
};

}  // namespace vramp::detail
