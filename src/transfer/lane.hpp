#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "transfer/fair_queue.hpp"
#include "transfer/slot.hpp"

namespace vramp::detail {

/// A queue, and the threads that serve it until destruction. No job may be under way by then.
class Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  FairQueue& queue() noexcept { return queue_; }

  /// `serve` returns when the queue is closed.
  void add_thread(const char* name, std::function<void()> serve);

 private:
  FairQueue queue_;
  std::vector<std::thread> threads_;
};

/// Either settles the task, passes it on, or starts it on the slot, which is idle. If it throws, it
/// has done none of these.
using TaskStep = std::function<void(const Task&, Slot&)>;

/// Runs each task of `queue` on the next of `slots`, so that one fills while the others' copies are
/// in flight. Returns when the queue is closed.
void serve_in_turn(FairQueue& queue, std::span<Slot> slots, const TaskStep& step);

std::vector<Slot> make_slots(StreamPool& streams, std::size_t first_index, std::size_t count,
                             std::size_t bytes);

}  // namespace vramp::detail
