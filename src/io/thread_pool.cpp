#include "io/thread_pool.hpp"

#include <cstdlib>
#include <utility>

#include "base/lifetime.hpp"
#include "base/spin.hpp"
#include "base/thread.hpp"

namespace vramp::detail {

ThreadPool& ThreadPool::general(bool uses_gpu) {
  static std::atomic<int> handled{0};
  run_at_exit([] { process_local<ThreadPool>().on_process_exit(); }, uses_gpu, handled);
  return process_local<ThreadPool>();
}

void ThreadPool::add(std::function<void()> task) {
  MutexLock lock(mutex_, Eagerly());
  if (exiting_) return;
  if (running_ + tasks_.size() >= threads_ && threads_ < kMostThreads) {
    try {
      start_thread("vramp-io", [this] { serve(); }).detach();
      ++threads_;
    } catch (...) {
      if (threads_ == 0) throw;
    }
  }
  tasks_.push_back(std::move(task));
  has_tasks_ = true;
  if (tasks_.size() <= lingering_) return;
  lock.unlock();
  added_.notify_one();
}

void ThreadPool::serve() {
  MutexLock lock(mutex_);
  for (;;) {
    // Waking a thread takes longer than a small task, and those tend to follow each other.
    ++lingering_;
    for (bool called = true; called && tasks_.empty() && !exiting_;) {
      lock.unlock();
      called = spin_for(std::chrono::microseconds(200), [&] { return has_tasks_.load(); });
      lock.lock_eagerly();
    }
    --lingering_;
    added_.wait(lock, [&]() REQUIRES(mutex_) { return !tasks_.empty(); });
    auto task = std::move(tasks_.front());
    tasks_.pop_front();
    has_tasks_ = !tasks_.empty();
    ++running_;
    lock.unlock();
    std::exchange(task, nullptr)();
    lock.lock_eagerly();
    --running_;
    finished_.notify_all();
  }
}

Deadline ThreadPool::until_exit() {
  return Deadline().or_when([this] { return exiting(); });
}

void ThreadPool::on_process_exit() {
  MutexLock lock(mutex_);
  exiting_ = true;
  auto abandoned = std::exchange(tasks_, {});
  lock.unlock();
  abandoned.clear();
  lock.lock();
  // One may be at the gate of a process that is suspended.
  finished_.wait_for(lock, std::chrono::seconds(5),
                     [&]() REQUIRES(mutex_) { return running_ == 0; });
}

void run_at_exit(void (*handler)(), bool uses_gpu, std::atomic<int>& done) {
  const int wanted = uses_gpu ? 2 : 1;
  if (done >= wanted) return;
  if (std::atexit(handler) != 0) throw std::bad_alloc();
  done = wanted;
}

}  // namespace vramp::detail
