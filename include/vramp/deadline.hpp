#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <string_view>

namespace vramp {

/// When a wait gives up: at a time, when asked to, or, by default, never.
class Deadline {
 public:
  using Clock = std::chrono::steady_clock;

  Deadline() = default;
  static Deadline after(Clock::duration timeout);

  /// A copy that also gives up once `interrupted` returns true. The waiting thread calls it, at
  /// least every 50 ms, with no lock held. This is how Ctrl-C reaches a wait.
  [[nodiscard]] Deadline or_when(std::function<bool()> interrupted) const;

  /// Throws Error (timed_out or interrupted) if it is time to give up waiting for `subject`.
  void check(std::string_view subject) const;

  /// How long a waiter may sleep before it must check() again; nothing if forever.
  [[nodiscard]] std::optional<Clock::duration> next_check() const;

 private:
  std::optional<Clock::time_point> expiry_;
  std::function<bool()> interrupted_;
};

}  // namespace vramp
