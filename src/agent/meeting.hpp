#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

#include "base/descriptor.hpp"

namespace vramp::detail {

/// Brings a group's members to a point at which all of their GPU work can finish.
///
/// When the gates close, one rank may have launched a collective that another has not. The first
/// one's kernel then waits for ever. So a member holds a shared lock while it has work in flight,
/// and the others let their calls through one at a time for as long as anybody holds that lock.
///
///   rank 0   launch k | gate closed, work in flight ............ | k ends, unlocks
///   rank 1   ........ | gate closed, idle | call | call | launch k | k ends, unlocks
class Meeting {
 public:
  /// All members give the same `number`, and join before any of them drains.
  explicit Meeting(std::uint64_t number);

  /// Returns when no member has work in flight. `await_own_work` waits for this process's calls and
  /// GPU work, and throws Error (timed_out) when the deadline that it is given passes.
  void drain(const std::function<void(const Deadline&)>& await_own_work,
             const Deadline& deadline) const;

 private:
  void note_work_in_flight(bool has_some) const;
  [[nodiscard]] bool has_another_work_in_flight() const noexcept;

  /// Whether that stays so for all of `time`.
  [[nodiscard]] bool stays_busy_elsewhere(Deadline::Clock::duration time,
                                          const Deadline& deadline) const;

  /// Returns whether the others were ever seen to wait for this process alone.
  bool finish_own_work(const std::function<void(const Deadline&)>& await_own_work,
                       const Deadline& deadline) const;

  Descriptor file_;
  std::uint64_t byte_;
};

}  // namespace vramp::detail
