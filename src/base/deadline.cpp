#include "vramp/deadline.hpp"

#include <algorithm>

#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp {

Deadline Deadline::after(Clock::duration timeout) {
  Deadline deadline;
  const auto now = Clock::now();
  if (timeout < Clock::time_point::max() - now) {
    deadline.expiry_ = now + std::max(timeout, Clock::duration::zero());
  }
  return deadline;
}

Deadline Deadline::or_when(std::function<bool()> interrupted) const {
  Deadline both = *this;
  if (!interrupted_) {
    both.interrupted_ = std::move(interrupted);
  } else if (interrupted) {
    both.interrupted_ = [first = interrupted_, second = std::move(interrupted)] {
      return first() || second();
    };
  }
  return both;
}

void Deadline::check(std::string_view subject) const {
  if (interrupted_ && interrupted_()) {
    throw Error(Errc::interrupted, std::string(subject),
                detail::text("interrupted while waiting for {}", subject));
  }
  if (expiry_ && Clock::now() >= *expiry_) {
    throw Error(Errc::timed_out, std::string(subject),
                detail::text("timed out while waiting for {}", subject));
  }
}

std::optional<Deadline::Clock::duration> Deadline::next_check() const {
  constexpr Clock::duration kLongestSleep = std::chrono::milliseconds(50);
  if (expiry_) return std::clamp(*expiry_ - Clock::now(), Clock::duration::zero(), kLongestSleep);
  if (interrupted_) return kLongestSleep;
  return std::nullopt;
}

}  // namespace vramp
