#include "base/kill_timer.hpp"

#include <cerrno>
#include <csignal>

#include "base/system_error.hpp"

namespace vramp::detail {

std::optional<timer_t> create_kill_timer() noexcept {
  sigevent expiry{};
  expiry.sigev_notify = SIGEV_SIGNAL;
  expiry.sigev_signo = SIGKILL;
  timer_t timer{};
  if (timer_create(CLOCK_MONOTONIC, &expiry, &timer) != 0) return std::nullopt;
  return timer;
}

void start_kill_timer(timer_t timer, std::chrono::seconds delay) noexcept {
  const itimerspec once{.it_interval = {}, .it_value = {delay.count(), 0}};
  timer_settime(timer, 0, &once, nullptr);
}

ScopedKillTimer::ScopedKillTimer(std::chrono::seconds limit) {
  const auto timer = create_kill_timer();
  if (!timer) throw system_error(errno, "make", "a timer");
  timer_ = *timer;
  start_kill_timer(timer_, limit);
}

ScopedKillTimer::~ScopedKillTimer() { timer_delete(timer_); }

}  // namespace vramp::detail
