#include "ipc/bell.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace vramp::detail {

void Bell::wake_all() noexcept {
  std::uint32_t word = word_;
  if ((word & kWanted) != 0 && word_.compare_exchange_strong(word, word + 1))
    syscall(SYS_futex, &word_, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Bell::sleep(std::uint32_t word, const Waiting& waiting, const Deadline& deadline,
                 Deadline::Clock::time_point start) {
  using namespace std::chrono_literals;
  std::chrono::nanoseconds pause = deadline.next_check().value_or(200ms);
  if (waiting.for_a_stream) {
    const auto eighth = (Deadline::Clock::now() - start) / 8;
    pause = std::min(pause, std::clamp<std::chrono::nanoseconds>(eighth, 10us, 2ms));
  }
  const timespec timeout{0, pause.count()};
  syscall(SYS_futex, &word_, FUTEX_WAIT, word, &timeout, nullptr, 0);
}

}  // namespace vramp::detail
