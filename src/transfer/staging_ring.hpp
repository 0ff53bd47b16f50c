#pragma once

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>

#include "base/mutex.hpp"
#include "transfer/fair_queue.hpp"
#include "transfer/slot.hpp"

namespace vramp::detail {

/// Moves tasks between the host and a GPU through a few large pinned slots, which all workers fill
/// or empty together. The link wants large copies, and the CPUs want a ring that stays in their
/// cache; a slot for each worker could give only one of the two. Thread-safe.
class StagingRing {
 public:
  /// Returns true if it has taken the task elsewhere.
  using Divert = std::function<bool(const Task&)>;

  StagingRing(StreamPool& streams, FairQueue& queue, std::size_t workers, std::size_t slot_bytes,
              Divert divert);

  /// Each worker calls it. It returns after close(), when no job may be under way.
  void serve();

  /// Call after pushing to the queue.
  void wake();
  void close();

 private:
  /// A slot goes from `vacant` to `exchanging`, then `copying`, and back; a download takes the
  /// middle two in the other order.
  struct Passage {
    Slot* slot = nullptr;
    Direction direction = Direction::upload;
    std::size_t next_task = 0;  // Where the next part starts.
    std::size_t next_byte = 0;
    std::size_t parts_unfinished = 0;
  };

  struct Way {
    std::vector<Slot> slots;
    std::vector<Passage> passages;
    std::vector<Passage*> vacant;  // Last in, first out: small transfers pin one slot only.
    std::deque<Passage*> copying;
    bool awaited = false;
  };

  // Each does one step, partly with the mutex released, or returns false at once.
  bool admit_tasks() REQUIRES(mutex_);
  bool await_oldest_copy() REQUIRES(mutex_);
  bool exchange_part() REQUIRES(mutex_);

  void stage(Slot& slot, std::span<const Task> tasks);
  void begin_exchange(Passage& passage) REQUIRES(mutex_);
  void begin_copies(Passage& passage) REQUIRES(mutex_);
  void vacate(Passage& passage) REQUIRES(mutex_);
  Way& way(Direction direction) REQUIRES(mutex_) {
    return ways_.at(static_cast<std::size_t>(direction));
  }

  FairQueue& queue_;
  std::size_t workers_;
  std::size_t slot_bytes_;
  Divert divert_;

  Mutex mutex_;
  std::condition_variable work_arrived_;
  std::array<Way, 2> ways_ GUARDED_BY(mutex_);
  // Those with parts that no worker has taken.
  std::deque<Passage*> exchanging_ GUARDED_BY(mutex_);
  std::size_t parts_untaken_ GUARDED_BY(mutex_) = 0;
  bool closed_ GUARDED_BY(mutex_) = false;
};

}  // namespace vramp::detail
