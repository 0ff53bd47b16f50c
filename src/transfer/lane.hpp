#pragma once

#include <functional>
#include <thread>
#include <vector>

#include "transfer/fair_queue.hpp"

namespace vramp::detail {

/// A queue, and the threads that serve it until destruction. No job may be under way by then.
class Lane {
 public:
  Lane() = default;
  Lane(const Lane&) = delete;
  Lane& operator=(const Lane&) = delete;
  ~Lane();

  FairQueue& queue() noexcept { return queue_; }

  /// `serve` returns when the queue is closed, if not before.
  void add_thread(const char* name, std::function<void()> serve);

  /// Adds a thread that gives each task to `perform`, which settles it, passes it on, or throws.
  void add_worker(const char* name, std::function<void(const Task&)> perform);

 private:
  FairQueue queue_;
  std::vector<std::thread> threads_;
};

}  // namespace vramp::detail
