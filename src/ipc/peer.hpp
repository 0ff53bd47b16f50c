#pragma once

#include <functional>
#include <set>

#include "base/mutex.hpp"
#include "device/viewed_stream.hpp"
#include "ipc/named_object.hpp"

namespace vramp::detail {

enum class Departure { closed, died };

/// A peer that leaves because of a failure counts as having died. That is so while an exception
/// unwinds the stack, and after these, for this thread and for the whole process.
void set_this_thread_failing(bool failing) noexcept;
void set_process_failing() noexcept;

/// A peer slot in a named object, and a watch on the others.
///
/// A peer holds the lock on its peer slot's byte, which the kernel takes from a dead process and
/// leaves to a stopped one. Whoever gets the lock of an occupied peer slot clears it up, and marks
/// it vacant last, so being killed halfway only leaves the work to the next. Thread-safe.
class Peer {
 public:
  /// What the kind of object does about a departure, before any stream that waits for the peer slot
  /// is let go. It may run again for the same one, and must not wait or call the driver.
  using ClearUp = std::function<void(std::size_t peer_slot, Departure)>;

  Peer(std::shared_ptr<NamedObject> object, ClearUp clear_up);
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;

  /// Waits for the devices whose streams it has used.
  ~Peer();

  /// Takes one of `peer_slots`, a set of bits, with `progress`. False if others have them all.
  [[nodiscard]] bool try_join(std::uint64_t peer_slots, std::uint64_t progress,
                              const Deadline& deadline);

  /// Throws Error (refused) instead.
  void join(std::uint64_t peer_slots, std::uint64_t progress, const Deadline& deadline);

  [[nodiscard]] NamedObject& object() const noexcept { return *object_; }
  [[nodiscard]] Control& control() const noexcept { return object_->control(); }
  [[nodiscard]] PeerSlot& peer_slot() const noexcept { return *peer_slot_; }

  /// Notes that a GPU may be at work on the object for this process.
  void note_use_of(const Device& device) const noexcept;

  /// Has `stream` store `value`, after `previous` is there, so that the word never goes back.
  void store_in_order(Device& device, StreamView stream, SharedWord& word, std::uint64_t previous,
                      std::uint64_t value);

  /// Has `stream` advance this peer slot's `reached`; returns to what. Callers serialize.
  std::uint64_t signal(Device& device, StreamView stream);

  /// Holds `stream` until `peer_slot` has reached `value`, which is queued already.
  void await_on(Device& device, StreamView stream, PeerSlot& peer_slot, std::uint64_t value);

 private:
  void enlist(Device& device, StreamView stream);
  void clear_up_after_the_dead();
  void vacate(std::size_t index, Departure departure);
  [[nodiscard]] bool lock(std::size_t index, ByteLock kind) const;

  std::shared_ptr<NamedObject> object_;
  ClearUp clear_up_;
  Descriptor locks_;
  PeerSlot* peer_slot_ = nullptr;
  Mutex mutex_;
  std::set<Device*> devices_ GUARDED_BY(mutex_);
};

/// Waits on the host for the work that `stream` has now.
void await_stream(Device& device, StreamView stream, const Deadline& deadline);

}  // namespace vramp::detail
