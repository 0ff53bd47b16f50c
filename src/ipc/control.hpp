#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "ipc/bell.hpp"

// The memory that the users of a named object share. It is ready as zeros. No word needs a lock, so
// a process that is killed or stopped holds none. Versions of vramp share its layout, so it never
// changes.

namespace vramp::detail {

using SharedWord = std::atomic<std::uint64_t>;
static_assert(SharedWord::is_always_lock_free);

/// One peer's words. They belong to whoever holds the lock on that byte of the file.
struct alignas(kApart) PeerSlot {
  SharedWord queued;  ///< The last value that one of its streams was told to store in `reached`.
  SharedWord reached;
  SharedWord progress;  ///< As its kind of object defines it.

  SharedWord pid;
  SharedWord pid_namespace;

  /// A killed process's kernels run on for a moment after it has lost its lock.
  SharedWord may_have_kernels;
  SharedWord found_dead_at;

  [[nodiscard]] bool is_pending() const noexcept { return reached < queued; }
};

inline constexpr std::size_t kPeerSlots = 64;

/// What each kind of object adds follows it.
struct Control {
  SharedWord occupied;  ///< A bit for each peer slot.
  SharedWord deaths;
  SharedWord withdrawn;       ///< Its name has gone, or is going.
  std::array<Bell, 2> bells;  ///< A departure rings them all.
  std::array<PeerSlot, kPeerSlots> peer_slots;
};

/// Calls `visit` with the index of each peer slot whose bit is set.
template <class Visit>
void for_each_peer_slot(std::uint64_t bits, Visit visit) {
  for (; bits != 0; bits &= bits - 1) visit(static_cast<std::size_t>(__builtin_ctzll(bits)));
}

/// Returns the larger, which the word then has.
inline std::uint64_t raise_to(SharedWord& word, std::uint64_t value) noexcept {
  std::uint64_t seen = word;
  while (seen < value && !word.compare_exchange_weak(seen, value)) {
  }
  return std::max(seen, value);
}

}  // namespace vramp::detail
