#pragma once

#include <map>
#include <memory>

#include "base/mutex.hpp"
#include "device/backend.hpp"

namespace vramp::detail {

/// Host memory that is never exported. It is anonymous, not a memory file, so it gets huge pages
/// and a forked child gets its own copy. Such pages cannot be in two places, so mapping moves them.
class PrivateMemories {
 public:
  std::unique_ptr<BackendMemory> create();

  /// Call before `range` is unmapped. If its memory's object still exists, that takes the pages
  /// back.
  void rescue(std::span<std::byte> range) noexcept;

 private:
  class Piece;

  Mutex mutex_;
  std::map<std::byte*, Piece*> mapped_ GUARDED_BY(mutex_);
};

}  // namespace vramp::detail
