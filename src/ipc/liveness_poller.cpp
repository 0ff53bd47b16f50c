#include "ipc/liveness_poller.hpp"

#include <condition_variable>
#include <map>

#include "base/failure.hpp"
#include "base/lifetime.hpp"
#include "base/mutex.hpp"
#include "base/thread.hpp"

namespace vramp::detail {
namespace {

struct LivenessPoller {
  Mutex mutex;
  std::condition_variable added;
  std::multimap<const void*, std::function<bool()>> polls GUARDED_BY(mutex);
  bool started GUARDED_BY(mutex) = false;

  [[noreturn]] void run() {
    for (MutexLock lock(mutex);;) {
      added.wait(lock, [&]() REQUIRES(mutex) { return !polls.empty(); });
      added.wait_for(lock, std::chrono::milliseconds(50), [] { return false; });
      std::erase_if(polls, [](const auto& poll) {
        bool goes_on = true;
        failure_of([&] { goes_on = poll.second(); });
        return !goes_on;
      });
    }
  }
};

}  // namespace

void begin_polling(const void* key, std::function<bool()> poll) {
  auto& poller = process_local<LivenessPoller>();
  const MutexLock lock(poller.mutex);
  if (!poller.started) start_thread("vramp-liveness", [&poller] { poller.run(); }).detach();
  poller.started = true;
  poller.polls.emplace(key, std::move(poll));
  if (poller.polls.size() == 1) poller.added.notify_one();
}

void end_polling(const void* key) noexcept {
  auto& poller = process_local<LivenessPoller>();
  const MutexLock lock(poller.mutex);
  poller.polls.erase(key);
}

}  // namespace vramp::detail
