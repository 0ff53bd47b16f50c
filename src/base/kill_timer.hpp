#pragma once

#include <chrono>
#include <ctime>
#include <optional>

// Timers at whose expiry the kernel kills this process, even if it is stopped or stuck.

namespace vramp::detail {

/// The timer is not running yet. Returns nothing, with errno set, if the kernel refuses.
std::optional<timer_t> create_kill_timer() noexcept;

/// Safe in a signal handler.
void start_kill_timer(timer_t timer, std::chrono::seconds delay) noexcept;

/// Kills this process if the object lasts for `limit`. Throws Error if it gets no timer.
class ScopedKillTimer {
 public:
  explicit ScopedKillTimer(std::chrono::seconds limit);
  ScopedKillTimer(const ScopedKillTimer&) = delete;
  ScopedKillTimer& operator=(const ScopedKillTimer&) = delete;
  ~ScopedKillTimer();

 private:
  timer_t timer_{};
};

}  // namespace vramp::detail
