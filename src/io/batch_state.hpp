#pragma once

#include <condition_variable>
#include <deque>
#include <functional>

#include "base/mutex.hpp"
#include "io/request.hpp"
#include "io/thread_pool.hpp"
#include "vramp/batch.hpp"

namespace vramp::detail {

/// The inside of a Batch. Thread-safe.
class BatchState : public std::enable_shared_from_this<BatchState> {
 public:
  struct Submission {
    std::uint64_t cookie = 0;
    IoRequest request{};
    std::exception_ptr refusal{};  ///< Instead of a request.
  };

  explicit BatchState(std::size_t capacity) : capacity_(capacity) {}

  void submit(std::vector<Submission> entries);
  std::vector<BatchEvent> status(std::size_t least, std::size_t most,
                                 std::optional<std::chrono::nanoseconds> timeout,
                                 const Deadline& deadline);
  void cancel();

  /// Cancels, waits for the entries that are running, and takes no more.
  void close() noexcept;

 private:
  using Flag = std::shared_ptr<std::atomic<bool>>;

  void call_for_help(std::size_t helpers, bool uses_gpu);
  void work(const Deadline& exit) noexcept;
  std::vector<Submission> take_group() REQUIRES(mutex_);
  void cancel_locked() REQUIRES(mutex_);
  void announce() REQUIRES(mutex_);

  std::size_t capacity_;
  ForkGuard guard_;
  const ThreadPool& pool_ = ThreadPool::general(false);
  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<Submission> waiting_ GUARDED_BY(mutex_);
  std::size_t running_ GUARDED_BY(mutex_) = 0;
  std::atomic<std::size_t> satisfies_{SIZE_MAX};  // The largest `least` that need not wait.
  bool closed_ GUARDED_BY(mutex_) = false;
  std::deque<BatchEvent> events_ GUARDED_BY(mutex_);
  Flag canceled_ = std::make_shared<std::atomic<bool>>(false);  // For those that are running.
};

}  // namespace vramp::detail
