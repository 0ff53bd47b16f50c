#pragma once

#include <condition_variable>
#include <functional>
#include <thread>

#include "base/descriptor.hpp"
#include "base/mutex.hpp"
#include "ipc/bell.hpp"

namespace vramp::detail {

/// A descriptor that is readable while a condition in shared memory holds. A thread, which starts
/// on first need, listens to the bell, so the other process need not know of it. Thread-safe.
class Readiness {
 public:
  /// `ready` is called on any thread.
  Readiness(Bell& bell, Waiting waiting, std::function<bool()> ready);
  Readiness(const Readiness&) = delete;
  Readiness& operator=(const Readiness&) = delete;
  ~Readiness();

  int descriptor();

  /// After anything that may have ended the condition.
  void review() {
    if (started_) lower_unless_ready();
  }

 private:
  /// Left alone in a forked child, where its thread is not.
  struct Listener {
    Mutex mutex;
    std::condition_variable lowered;
    bool raised GUARDED_BY(mutex) = false;
    std::thread thread;
  };

  void listen();
  void lower_unless_ready();

  Bell& bell_;
  Waiting waiting_;
  std::function<bool()> ready_;
  ForkGuard guard_;
  Descriptor flag_;
  std::atomic<bool> started_{false};
  std::atomic<bool> ending_{false};
  std::unique_ptr<Listener> listener_ = std::make_unique<Listener>();
};

}  // namespace vramp::detail
