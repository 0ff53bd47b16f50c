#pragma once

#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "memory/pool.hpp"
#include "snapshot/snapshot.hpp"

namespace vramp::detail {

/// A pool, and what parking it needs. The one with no name is never parked and keeps no counts.
struct Tag {
  enum class State { awake, moving, parked };

  Tag(Device& device, std::string label) : name(std::move(label)), pool(device) {}

  std::string name;
  Pool pool;
  std::size_t live = 0;
  std::size_t peak = 0;
  std::vector<std::thread::id> copying;  ///< Those in which vramp is reading or writing its blocks.

  /// While it is moving, the allocator's mutex is released, and what follows is the mover's alone.
  State state = State::awake;

  std::vector<Extent> pieces;          ///< As they were mapped, and sorted.
  std::unique_ptr<Snapshot> snapshot;  ///< Null if the bytes were discarded.
};

/// A block that is in no stream's heap.
struct Block {
  enum class State {
    live,
    reserved,  ///< What is left of a reservation.
    freed,     ///< Still charged, until its graph is gone or the device has been waited for.
  };

  std::size_t bytes = 0;
  Tag* tag = nullptr;  ///< Null if it is from the driver's pool.
  State state = State::live;
  std::uint64_t stream_id = 0;
  std::optional<std::uint64_t> capture_id{};
};

}  // namespace vramp::detail
