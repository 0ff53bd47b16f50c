#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "device/fingerprint.hpp"
#include "snapshot/parked_bytes.hpp"
#include "transfer/plan.hpp"

namespace vramp::detail {

/// Host copies of equal chunks of a GPU's memory, by address, in memory or in a folder. Its room is
/// used again, and goes back at destruction. Callers serialize all but get() and put().
class ChunkCopies final : public HostBytes {
 public:
  ChunkCopies(std::size_t chunk_bytes, std::filesystem::path folder);

  /// From now on these are the chunks. Returns those that have to be downloaded: not the ones that
  /// are all zero, nor those whose copy has that fingerprint. Without `prints`, all. If it throws,
  /// or the download fails, destroy this object.
  std::vector<CopyRange> renew(std::span<std::byte* const> chunks,
                               const std::optional<std::vector<Fingerprint>>& prints);

  /// After that download.
  void commit();

  /// Nothing for a chunk that is all zero.
  [[nodiscard]] std::optional<CopyRange> copy_of(std::byte* chunk) const;

  [[nodiscard]] std::uint64_t key() const noexcept { return key_; }  ///< For the fingerprints.
  [[nodiscard]] std::uint64_t room() const noexcept { return room_; }
  [[nodiscard]] const std::filesystem::path& folder() const noexcept { return folder_; }

  void get(std::uint64_t offset, std::span<std::byte> target) override;
  void put(std::uint64_t offset, std::span<const std::byte> source) override;

 private:
  struct Copied {
    std::uint64_t offset = 0;
    std::optional<Fingerprint> print;
  };

  void make_room(std::size_t chunks);

  std::size_t chunk_bytes_;
  std::filesystem::path folder_;
  std::uint64_t key_;
  std::map<std::byte*, Copied> copied_;
  std::map<std::uint64_t, std::unique_ptr<ParkedBytes>> stores_;  // By their first offset.
  std::vector<std::uint64_t> vacant_;
  std::uint64_t room_ = 0;
};

}  // namespace vramp::detail
