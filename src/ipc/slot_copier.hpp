#pragma once

#include <map>

#include "base/mutex.hpp"
#include "ipc/ring.hpp"

namespace vramp::detail {

/// Copies between a channel's slots and memory anywhere, and returns when that is done.
/// Thread-safe.
class SlotCopier {
 public:
  SlotCopier(const Ring& ring, const Peer& peer) : ring_(ring), peer_(peer) {}

  /// Throws Error if the range passes the end of its allocation.
  void require_usable(const void* address, std::size_t bytes) const {
    if (bytes > 0) std::ignore = outside(address, bytes);
  }

  void copy_in(void* slot, const void* source, std::size_t bytes);
  void copy_out(void* target, const void* slot, std::size_t bytes);

 private:
  struct End {
    std::byte* address;
    Device* gpu;  ///< Null for the host.
  };

  [[nodiscard]] End in_ring(const void* slot) const;
  [[nodiscard]] End outside(const void* address, std::size_t bytes) const;
  void copy(End target, End source, std::size_t bytes);

  const Ring& ring_;
  const Peer& peer_;
  Mutex mutex_;
  std::map<Device*, std::unique_ptr<BackendStream>> streams_ GUARDED_BY(mutex_);
};

}  // namespace vramp::detail
