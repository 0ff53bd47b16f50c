#pragma once

#include <cstddef>
#include <memory>
#include <string_view>

#include "vramp/sharing.hpp"

namespace vramp {

namespace detail {
class BarrierState;
}

/// Holds threads, of any processes, until a number of them have come; again and again.
/// A handle, and thread-safe.
class Barrier {
 public:
  /// `parties` is 1 to 65,535.
  static Barrier create(std::string_view name, std::size_t parties,
                        const CreateOptions& options = {});
  static Barrier open(std::string_view name, const OpenOptions& options = {});

  /// Throws Error (canceled), and (peer_died) once on each handle after a process has died with the
  /// barrier open. A wait that throws does not count as having come, and the barrier stays usable.
  void wait(const Deadline& deadline = {}, WaitMode how = WaitMode::sleep);

  /// Ends every process's present and later waits, until reset().
  void cancel();

  /// It does nothing unless the barrier is canceled.
  void reset();

  [[nodiscard]] std::size_t parties() const noexcept;

  explicit Barrier(std::shared_ptr<detail::BarrierState> state) noexcept;
  [[nodiscard]] detail::BarrierState& state() const noexcept { return *state_; }

 private:
  std::shared_ptr<detail::BarrierState> state_;
};

}  // namespace vramp
