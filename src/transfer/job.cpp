#include "transfer/job.hpp"

#include <utility>

namespace vramp::detail {

void Job::fail(std::exception_ptr failure) noexcept {
  const MutexLock lock(mutex_);
  if (!failed_.exchange(true)) failure_ = std::move(failure);
  changed_.notify_all();
}

void Job::settle(std::size_t tasks) noexcept {
  const MutexLock lock(mutex_);
  unsettled_ -= tasks;
  if (unsettled_ > 0) return;
  ticket_ = nullptr;
  changed_.notify_all();
}

bool Job::wait_for(std::optional<Deadline::Clock::duration> timeout) {
  MutexLock lock(mutex_);
  const auto over = [&]() REQUIRES(mutex_) { return unsettled_ == 0 || failed_; };
  if (timeout) return changed_.wait_for(lock, *timeout, over);
  changed_.wait(lock, over);
  return true;
}

void Job::finish() {
  MutexLock lock(mutex_);
  changed_.wait(lock, [&]() REQUIRES(mutex_) { return unsettled_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

}  // namespace vramp::detail
