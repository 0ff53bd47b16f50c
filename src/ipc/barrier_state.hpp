#pragma once

#include <optional>

#include "ipc/peer.hpp"

namespace vramp::detail {

/// The inside of a Barrier. All that changes is one word, so no kill leaves it half changed.
class BarrierState {
 public:
  static Blueprint blueprint(std::size_t parties);
  BarrierState(const std::shared_ptr<NamedObject>& object, const Deadline& deadline);

  void wait(const Deadline& deadline, WaitMode how);
  void cancel();
  void reset();

  [[nodiscard]] NamedObject& object() const noexcept { return peer_.object(); }

 private:
  enum class Fault : std::uint16_t { none, died, canceled };

  struct alignas(8) Round {
    std::uint16_t breaks;  ///< Rounds that have ended by a fault.
    std::uint16_t arrived;
    std::uint32_t passes : 30;
    std::uint32_t fault : 2;  ///< While there is one, nobody arrives or leaves.
  };

  struct Body {
    alignas(kApart) std::atomic<Round> round;

    /// The last broken rounds, by which a slow waiter tells whether its own was one.
    alignas(kApart) std::array<std::atomic<Round>, 256> broken;

    void spoil(Fault fault);
    void move_on_from(Round spoiled);
  };

  /// Nothing if this was the last to come.
  std::optional<Round> arrive();
  [[nodiscard]] std::optional<Fault> outcome_of(Round joined, Round now) const;
  [[nodiscard]] std::optional<Fault> withdraw_from(Round joined);
  [[noreturn]] void raise(Fault fault);

  Body& body_;
  Peer peer_;
  std::atomic<std::uint16_t> seen_breaks_{0};
};

}  // namespace vramp::detail
