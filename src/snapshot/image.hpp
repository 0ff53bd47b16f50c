#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <vector>

#include "base/random.hpp"
#include "device/mappings.hpp"
#include "snapshot/snapshot.hpp"

namespace vramp::detail {

class Pipeline;

/// Takes all that vramp has mapped on one GPU off it, and puts it back. From save() to finish() the
/// gate is closed and the GPU idle. Only for threads that are exempt from the gate, one at a time.
class Image {
 public:
  explicit Image(Device& gpu) : gpu_(gpu) {}

  /// How many bytes need a copy. A save before the next finish() does not work that out again.
  std::uint64_t survey(std::span<const Mapping> mappings, const Deadline& deadline);

  /// Copies private memory to the host, or to `folder`, and changes nothing on the GPU. Returns the
  /// bytes that it had to copy.
  std::uint64_t save(std::vector<Mapping> mappings, const std::filesystem::path& folder,
                     const Deadline& deadline);

  void evacuate() noexcept;

  /// Both in one, a part at a time, and calls `freed` after each. If it throws, wake() brings back
  /// what has left, if anything has.
  std::uint64_t save_and_evacuate(std::vector<Mapping> mappings,
                                  const std::filesystem::path& folder,
                                  const std::function<void()>& freed);
  [[nodiscard]] bool has_mappings() const noexcept { return !mappings_.empty(); }

  /// Returns the bytes that it copied. If it throws, all is off the GPU again and nothing is lost.
  std::uint64_t wake();

  /// The copy stays until drop_copy(), for the next save() to compare with.
  void finish() noexcept;
  void drop_copy() noexcept;

  [[nodiscard]] Savings savings() const { return snapshot_ ? snapshot_->savings() : Savings(); }

  /// The room that the copy takes.
  [[nodiscard]] std::uint64_t stored_bytes() const noexcept {
    return snapshot_ ? snapshot_->room() : 0;
  }

  /// Where the copy is; empty for host memory.
  [[nodiscard]] std::string folder() const { return snapshot_ ? snapshot_->folder().native() : ""; }

 private:
  /// Returns what has to be downloaded, in the order of `mappings`.
  std::vector<CopyRange> plan(std::span<const Mapping> mappings,
                              const std::filesystem::path& folder, const Deadline& deadline);
  std::uint64_t refill(std::span<const Mapping> batch, Pipeline& pipeline, BackendStream& stream);

  Device& gpu_;
  std::vector<Mapping> mappings_;
  std::unique_ptr<Snapshot> snapshot_;
  std::uint64_t fingerprint_key_ = unpredictable_number();
  bool is_surveyed_ = false;
  bool is_whole_ = false;  // Whether all that has a place in the copy is in it.
};

}  // namespace vramp::detail
