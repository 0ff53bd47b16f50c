#include "ipc/patrol.hpp"

#include <condition_variable>
#include <map>
#include <mutex>

#include "base/failure.hpp"
#include "base/lifetime.hpp"
#include "base/thread.hpp"

namespace vramp::detail {
namespace {

struct Patrol {
  std::mutex mutex;
  std::condition_variable added;
  std::multimap<const void*, std::function<bool()>> rounds;
  bool started = false;

  [[noreturn]] void run() {
    for (std::unique_lock lock(mutex);;) {
      added.wait(lock, [&] { return !rounds.empty(); });
      added.wait_for(lock, std::chrono::milliseconds(50), [] { return false; });
      std::erase_if(rounds, [](const auto& round) {
        bool goes_on = true;
        failure_of([&] { goes_on = round.second(); });
        return !goes_on;
      });
    }
  }
};

}  // namespace

void begin_round(const void* key, std::function<bool()> round) {
  auto& patrol = process_local<Patrol>();
  const std::scoped_lock lock(patrol.mutex);
  if (!patrol.started) start_thread("vramp-patrol", [&patrol] { patrol.run(); }).detach();
  patrol.started = true;
  patrol.rounds.emplace(key, std::move(round));
  if (patrol.rounds.size() == 1) patrol.added.notify_one();
}

void end_round(const void* key) noexcept {
  auto& patrol = process_local<Patrol>();
  const std::scoped_lock lock(patrol.mutex);
  patrol.rounds.erase(key);
}

}  // namespace vramp::detail
