#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "vramp/deadline.hpp"

namespace vramp::detail {

/// The tally of one transfer. Thread-safe.
class Job {
 public:
  /// It keeps `ticket` until all its tasks have settled. `stop` counts as a failure with nothing to
  /// throw.
  explicit Job(std::size_t tasks, std::shared_ptr<void> ticket = {},
               const std::atomic<bool>* stop = nullptr)
      : unsettled_(tasks), ticket_(std::move(ticket)), stop_(stop) {}

  /// Keeps the first failure. Tasks that have not started are skipped from then on.
  void fail(std::exception_ptr failure) noexcept;
  [[nodiscard]] bool failed() const noexcept { return failed_ || (stop_ != nullptr && *stop_); }

  /// Every task settles exactly once, when it will touch the caller's memory no more.
  void settle(std::size_t tasks) noexcept;

  /// Whether the job has failed or all its tasks have settled, by the end of `timeout`.
  bool wait_for(std::optional<Deadline::Clock::duration> timeout);

  /// Waits until all tasks have settled, then throws the failure, if any.
  void finish();

  std::atomic<std::uint64_t> bytes_done{0};
  std::atomic<std::uint64_t> bytes_direct{0};  ///< Those that came by O_DIRECT.

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  std::size_t unsettled_ GUARDED_BY(mutex_);
  std::shared_ptr<void> ticket_ GUARDED_BY(mutex_);
  const std::atomic<bool>* stop_;
  std::exception_ptr failure_ GUARDED_BY(mutex_);
  std::atomic<bool> failed_{false};
};

}  // namespace vramp::detail
