#pragma once

#include <optional>

#include "device/cuda/share.hpp"

// How shares get from one process to another. A process that has made shared memory serves
// descriptors of it on an abstract socket, which its number names. Thread-safe.

namespace vramp::detail {

/// Starts the thread that does so, unless it runs already.
void serve_shares();

/// A piece of a block that vramp has given a program, as a legacy handle names it.
struct PieceName {
  std::uint64_t block_start = 0;  ///< In the exporter.
  std::uint64_t block_id = 0;
  std::uint64_t offset_in_region = 0;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.block_start), field(2, self.block_id),
                      field(3, self.offset_in_region));
  }
};

/// A connection to the process of that number. Each call throws Error (timed_out) if that is silent
/// for long.
class ShareSource {
 public:
  explicit ShareSource(std::uint64_t number);

  /// False if the process has ended.
  explicit operator bool() const noexcept { return static_cast<bool>(socket_); }

  /// These two make this process a member, and wake the exporter if it sleeps. They give null if
  /// the exporter no longer has the memory. Call them under a pass of the gate.
  std::shared_ptr<Share> join(ShareKey key, Device& gpu);
  std::shared_ptr<Share> join(const PieceName& piece, Device& gpu);

  struct Fetched {
    Descriptor memory;  ///< Empty if that process does not have it now.
    std::uint64_t generation = 0;
  };

  /// For a member that is waking.
  Fetched fetch(ShareKey key);

  /// The file of its EventTable, which it gives even while it is suspended. Empty if it has none.
  Descriptor fetch_events();

 private:
  Descriptor socket_;
};

}  // namespace vramp::detail
