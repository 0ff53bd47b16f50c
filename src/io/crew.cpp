#include "io/crew.hpp"

#include <cstdlib>
#include <utility>

#include "base/lifetime.hpp"
#include "base/thread.hpp"

namespace vramp::detail {

Crew& Crew::general(bool uses_gpu) {
  static std::atomic<int> handled{0};
  run_at_exit([] { process_local<Crew>().meet_exit(); }, uses_gpu, handled);
  return process_local<Crew>();
}

void Crew::add(std::function<void()> errand) {
  std::unique_lock lock(mutex_);
  if (exiting_) return;
  if (running_ + errands_.size() >= threads_ && threads_ < kMostThreads) {
    try {
      start_thread("vramp-io", [this] { serve(); }).detach();
      ++threads_;
    } catch (...) {
      if (threads_ == 0) throw;
    }
  }
  errands_.push_back(std::move(errand));
  lock.unlock();
  added_.notify_one();
}

void Crew::serve() {
  std::unique_lock lock(mutex_);
  for (;;) {
    added_.wait(lock, [&] { return !errands_.empty(); });
    auto errand = std::move(errands_.front());
    errands_.pop_front();
    ++running_;
    lock.unlock();
    std::exchange(errand, nullptr)();
    lock.lock();
    --running_;
    finished_.notify_all();
  }
}

Deadline Crew::until_exit() {
  return Deadline().or_when([this] { return exiting(); });
}

void Crew::meet_exit() {
  std::unique_lock lock(mutex_);
  exiting_ = true;
  auto abandoned = std::exchange(errands_, {});
  lock.unlock();
  abandoned.clear();
  lock.lock();
  // One may be at the gate of a process that is suspended.
  finished_.wait_for(lock, std::chrono::seconds(5), [&] { return running_ == 0; });
}

void run_at_exit(void (*handler)(), bool uses_gpu, std::atomic<int>& done) {
  const int wanted = uses_gpu ? 2 : 1;
  if (done >= wanted) return;
  if (std::atexit(handler) != 0) throw std::bad_alloc();
  done = wanted;
}

}  // namespace vramp::detail
