#pragma once

#include <memory>
#include <set>
#include <vector>

#include "device/mappings.hpp"
#include "snapshot/prefill.hpp"
#include "snapshot/snapshot.hpp"

namespace vramp::detail {

class Pipeline;

/// One attempt to bring mappings back from a snapshot. The worker fills what it has pinned, and
/// this process all the rest. The arguments must outlast it. Only for threads that are exempt from
/// the gate.
class Waking {
 public:
  /// What the worker can copy from, each with its number for a WorkerCopy.
  using Sources = std::vector<std::pair<FileStamp, std::uint32_t>>;

  /// Has the worker begin. It calls no driver, and `leave_free` is what a restore will need.
  Waking(Device& gpu, std::vector<Mapping> mappings, Snapshot& snapshot, WorkerLink& worker,
         std::uint64_t leave_free);

  /// Goes on from `filled`, which are the first pieces of plan() for the same arguments.
  Waking(Device& gpu, std::vector<Mapping> mappings, Snapshot& snapshot, WorkerLink& worker,
         std::vector<Descriptor> filled);

  /// What the worker could fill from the snapshot's files, with their absolute paths.
  static WakePlan plan(Device& gpu, std::vector<Mapping> mappings, Snapshot& snapshot);

  /// Whether the worker may have taken some of the room already.
  [[nodiscard]] bool has_begun() const noexcept { return prefill_ != nullptr; }

  /// Call it once. `fingerprint_key` is that of the snapshot's fingerprints. Returns the bytes that
  /// were copied. If it throws, all is off the GPU again and nothing is lost.
  std::uint64_t finish(std::uint64_t fingerprint_key);

 private:
  /// What the worker is asked for in one mapping.
  struct Share {
    WorkerPiece piece;
    std::uint64_t bytes = 0;
    std::set<const std::byte*> uploads;  ///< Where those start that it covers.
  };

  Waking(Device& gpu, Snapshot& snapshot) : gpu_(gpu), snapshot_(snapshot) {}
  [[nodiscard]] Share share_of(const Mapping& mapping, const Sources& sources) const;

  /// Sets `mappings_` and `shares_`, and returns the pieces of the shares.
  std::vector<WorkerPiece> divide(std::vector<Mapping> mappings, const Sources& sources,
                                  std::size_t most_pieces);
  void refill(Snapshot::Restoration restoration, const std::set<const std::byte*>& done,
              Pipeline& pipeline, BackendStream& stream);
  void mend(Snapshot::Ranges handed, std::uint64_t key, Pipeline& pipeline, BackendStream& stream);

  Device& gpu_;
  std::vector<Mapping> mappings_;  // Those of `shares_` come first.
  Snapshot& snapshot_;
  std::vector<Share> shares_;
  std::unique_ptr<Prefill> prefill_;
  std::optional<Codec> codec_;
};

}  // namespace vramp::detail
