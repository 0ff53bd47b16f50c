#pragma once

#include <mutex>
#include <shared_mutex>

#include "base/spin.hpp"

// Mutexes that say what they guard. `make lint` has Clang check that; other builds ignore it.

#ifdef VRAMP_THREAD_SAFETY_ANALYSIS
#define VRAMP_THREAD_SAFETY(attribute) __attribute__((attribute))
#else
#define VRAMP_THREAD_SAFETY(attribute)
#endif

/// The member may be used only while that mutex is held.
#define GUARDED_BY(mutex) VRAMP_THREAD_SAFETY(guarded_by(mutex))

/// The caller holds that mutex.
#define REQUIRES(...) VRAMP_THREAD_SAFETY(requires_capability(__VA_ARGS__))

/// The function returns a MutexLock that holds that mutex.
#define RETURNS_LOCK_OF(mutex) VRAMP_THREAD_SAFETY(acquire_capability(mutex))

/// The function locks in a way that the analysis cannot follow, and its comment says how.
#define NO_THREAD_SAFETY_ANALYSIS VRAMP_THREAD_SAFETY(no_thread_safety_analysis)

namespace vramp::detail {

class VRAMP_THREAD_SAFETY(capability("mutex")) Mutex : public std::mutex {
 public:
  /// For a lambda that runs under its caller's lock, which the analysis does not see.
  void assume_held() const noexcept VRAMP_THREAD_SAFETY(assert_capability(this)) {}
};

/// Asks a MutexLock's constructor for lock_eagerly().
struct Eagerly {};

/// It can be given to a std::condition_variable.
class VRAMP_THREAD_SAFETY(scoped_lockable) MutexLock : public std::unique_lock<std::mutex> {
 public:
  explicit MutexLock(Mutex& mutex) VRAMP_THREAD_SAFETY(acquire_capability(mutex))
      : unique_lock(mutex) {}

  MutexLock(Mutex& mutex, Eagerly /*unused*/)
      VRAMP_THREAD_SAFETY(acquire_capability(mutex)) NO_THREAD_SAFETY_ANALYSIS
      : unique_lock(mutex, std::defer_lock) {
    lock_eagerly();
  }

  MutexLock(MutexLock&&) noexcept = default;
  ~MutexLock() VRAMP_THREAD_SAFETY(release_capability()) = default;

  void lock() VRAMP_THREAD_SAFETY(acquire_capability()) { unique_lock::lock(); }
  void unlock() VRAMP_THREAD_SAFETY(release_capability()) { unique_lock::unlock(); }

  /// For a mutex that is held only briefly, and for which going to sleep would cost more.
  void lock_eagerly() VRAMP_THREAD_SAFETY(acquire_capability()) {
    if (!spin_for(std::chrono::microseconds(20), [&] { return try_lock(); })) unique_lock::lock();
  }
};

/// Releases a mutex that the thread holds, and takes it again at destruction.
class VRAMP_THREAD_SAFETY(scoped_lockable) MutexUnlock {
 public:
  explicit MutexUnlock(Mutex& mutex) VRAMP_THREAD_SAFETY(release_capability(mutex))
      : mutex_(mutex) {
    mutex.unlock();
  }
  MutexUnlock(const MutexUnlock&) = delete;
  MutexUnlock& operator=(const MutexUnlock&) = delete;
  ~MutexUnlock() VRAMP_THREAD_SAFETY(release_capability()) { mutex_.lock(); }

 private:
  Mutex& mutex_;
};

class VRAMP_THREAD_SAFETY(capability("mutex")) SharedMutex : public std::shared_mutex {};

class VRAMP_THREAD_SAFETY(scoped_lockable) WriterLock : public std::unique_lock<std::shared_mutex> {
 public:
  explicit WriterLock(SharedMutex& mutex) VRAMP_THREAD_SAFETY(acquire_capability(mutex))
      : unique_lock(mutex) {}
  ~WriterLock() VRAMP_THREAD_SAFETY(release_capability()) = default;

  void unlock() VRAMP_THREAD_SAFETY(release_capability()) { unique_lock::unlock(); }
};

class VRAMP_THREAD_SAFETY(scoped_lockable) ReaderLock : public std::shared_lock<std::shared_mutex> {
 public:
  explicit ReaderLock(SharedMutex& mutex) VRAMP_THREAD_SAFETY(acquire_shared_capability(mutex))
      : shared_lock(mutex) {}
  ~ReaderLock() VRAMP_THREAD_SAFETY(release_capability()) = default;
};

/// A value that can be reached only under its mutex.
template <class T>
class Guarded {
 public:
  /// Returns `use(value)`.
  template <class Use>
  auto with(Use use) {
    const MutexLock lock(mutex_);
    return use(value_);
  }

 private:
  Mutex mutex_;
  T value_ GUARDED_BY(mutex_);
};

}  // namespace vramp::detail
