#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>

#include "base/mutex.hpp"
#include "vramp/deadline.hpp"

namespace vramp::detail {

/// Threads for I/O that nobody waits in. They start as they are needed, and stay. Never destroy
/// one. Thread-safe.
class ThreadPool {
 public:
  static constexpr std::size_t kMostThreads = 16;

  /// The one for futures and batches, once it is ready for the process's exit.
  static ThreadPool& general(bool uses_gpu);

  /// `task` must not throw. Once the process is exiting, it is destroyed without having run.
  void add(std::function<void()> task);

  /// For tasks: it comes when the process exits.
  [[nodiscard]] Deadline until_exit();
  [[nodiscard]] bool exiting() const noexcept { return exiting_; }

  /// Waits a few seconds at most for the tasks that are running.
  void on_process_exit();

 private:
  void serve();

  Mutex mutex_;
  std::condition_variable added_;
  std::condition_variable finished_;
  std::deque<std::function<void()>> tasks_ GUARDED_BY(mutex_);
  std::size_t threads_ GUARDED_BY(mutex_) = 0;
  std::size_t running_ GUARDED_BY(mutex_) = 0;
  std::size_t lingering_ GUARDED_BY(mutex_) = 0;
  std::atomic<bool> has_tasks_{false};
  std::atomic<bool> exiting_{false};
};

/// Has `handler` run at exit, before the CUDA runtime's if a GPU is in use by now. It may be called
/// twice. `done` is the caller's record of this.
void run_at_exit(void (*handler)(), bool uses_gpu, std::atomic<int>& done);

}  // namespace vramp::detail
