#pragma once

#include <filesystem>
#include <memory>
#include <vector>

#include "device/mappings.hpp"
#include "memory/chunk_copies.hpp"

namespace vramp::detail {

class Pipeline;

/// Takes all that vramp has mapped on one GPU off it, and puts it back. From save() to finish() the
/// gate is closed and the GPU idle. Only for threads that are exempt from the gate, one at a time.
class Image {
 public:
  explicit Image(Device& gpu) : gpu_(gpu) {}

  /// Copies private memory to the host, or to `folder`, and changes nothing on the GPU. Returns the
  /// bytes that it had to copy.
  std::uint64_t save(std::vector<Mapping> mappings, const std::filesystem::path& folder,
                     const Deadline& deadline);

  void evacuate() noexcept;

  /// Returns the bytes that it copied. If it throws, all is off the GPU again and nothing is lost.
  std::uint64_t wake();

  /// The copy stays, for the next save() to compare with.
  void finish() noexcept { mappings_.clear(); }

  /// The room that the copy takes.
  [[nodiscard]] std::uint64_t stored_bytes() const noexcept {
    return copies_ ? copies_->room() : 0;
  }

 private:
  std::uint64_t refill(std::span<const Mapping> batch, Pipeline& pipeline, BackendStream& stream);

  Device& gpu_;
  std::vector<Mapping> mappings_;
  std::unique_ptr<ChunkCopies> copies_;
};

}  // namespace vramp::detail
