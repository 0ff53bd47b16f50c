#pragma once

#include <functional>
#include <list>

#include "base/random.hpp"
#include "keeper/session.hpp"
#include "suspend/coordinator.hpp"

namespace vramp::detail {

/// Puts groups of processes to sleep, all or nothing: it drives a coordinator for each group, with
/// orders that the members answer in their reports. It never waits.
class ProcessEvictions {
 public:
  /// Gives the session of a tenant, or null if that has gone.
  using FindTenant = std::function<Session*(std::uint64_t id)>;

  /// `members` run, or are partly parked. If their records say how much may stay, each parks only
  /// the rest. Call advance() afterwards.
  void start(std::span<Session* const> members);

  /// Takes the replies, deaths and silences since the last call, and sends the orders that follow.
  void advance(const FindTenant& find_tenant);

  [[nodiscard]] bool is_under_way() const noexcept { return !evictions_.empty(); }

 private:
  struct GroupEviction {
    Coordinator coordinator;
    std::vector<std::uint64_t> members;
    std::uint64_t meeting = 0;
  };

  void send(GroupEviction& eviction, const Coordinator::Order& order, Session* session);

  std::list<GroupEviction> evictions_;

  // A tenant may still report the last keeper's order, so the serials begin at random.
  std::uint64_t last_serial_ = unpredictable_number() >> 8U;
};

}  // namespace vramp::detail
