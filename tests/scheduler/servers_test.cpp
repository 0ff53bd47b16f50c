#include <random>

#include "scheduler/situations.hpp"

namespace vramp::test {
namespace {

/// Servers that get requests at random, some of which grow during one. A tick is 50 ms, in which a
/// process moves 8 units. Now and then a victim turns out to be busy.
class Simulation {
 public:
  static constexpr std::int64_t kRoom = 100;

  explicit Simulation(unsigned seed) : chance_(seed), by_budget_(seed % 2 == 0) {
    for (std::uint64_t id = 1, count = 3 + (seed % 6); id <= count; ++id) {
      // Groups have up to two members, and fit.
      const bool is_paired = id <= 4 && seed % 3 == 0;
      servers_.push_back({.id = id,
                          .group = is_paired ? (id + 1) / 2 : 10 + id,
                          .size = roll(5, is_paired ? 35 : 80)});
    }
  }

  /// The longest that a request has waited, in ticks.
  std::int64_t run(std::int64_t ticks) {
    for (now_ = 1; now_ <= ticks && !testing::Test::HasFailure(); ++now_) {
      for (Server& server : servers_) step(server);
      for (const Decision& decision : decide(situation())) obey(decision);
      std::int64_t held = 0;
      for (const Server& server : servers_) {
        held += server.has + server.promised;
        if (server.asked_at != 0) longest_ = std::max(longest_, now_ - server.asked_at);
      }
      EXPECT_LE(held, kRoom);
    }
    return longest_;
  }

 private:
  struct Server {
    std::uint64_t id;
    std::uint64_t group;
    std::int64_t size;
    Phase phase = Phase::away;
    std::int64_t has = 0;
    std::int64_t promised = 0;
    std::int64_t growth = 0;  // For the present request.
    std::int64_t work = 0;
    std::int64_t asked_at = 0;
    std::int64_t wants_since = 0;
    std::int64_t place = 0;
    std::int64_t active_at = 0;
    std::int64_t running_since = 0;

    [[nodiscard]] std::int64_t lack() const {
      return size + (phase == Phase::running ? growth : 0) - has - promised;
    }
  };

  std::int64_t roll(std::int64_t least, std::int64_t most) {
    return std::uniform_int_distribution<std::int64_t>(least, most)(chance_);
  }

  void step(Server& server) {
    if (server.asked_at == 0 && roll(0, 15) == 0) {
      server.asked_at = now_;
      server.work = roll(1, 6);
      server.growth = roll(0, 3) == 0 ? roll(1, 15) : 0;
    }
    if (server.phase == Phase::leaving) {
      server.has -= std::min<std::int64_t>(server.has, 8);
      if (server.has == 0) server.phase = Phase::away;
      return;
    }
    const std::int64_t taken = std::min<std::int64_t>(server.promised, 8);
    server.promised -= taken;
    server.has += taken;
    if (taken > 0) server.active_at = now_;
    if (server.phase == Phase::returning && server.has == server.size) {
      server.phase = Phase::running;
      server.running_since = now_;
    }
    if (server.asked_at != 0 && server.lack() > 0 && server.wants_since == 0) {
      server.wants_since = now_;
      // As the keeper has it.
      if (server.phase != Phase::running || 50 * (now_ - server.running_since) >= kLeastRunMs)
        server.place = now_;
    }
    if (server.asked_at == 0 || server.phase != Phase::running ||
        server.has < server.size + server.growth)
      return;
    server.active_at = now_;
    if (--server.work > 0) return;
    server.has = server.size;
    server.asked_at = server.growth = 0;
  }

  [[nodiscard]] Situation situation() const {
    Situation made;
    std::vector<Server> by_age = servers_;
    std::ranges::stable_sort(by_age, {}, &Server::place);
    std::int64_t free = kRoom;
    for (const Server& server : by_age) {
      free -= server.has;
      const GpuBytes held = on_gpu(server.has + server.promised);
      made.occupants.push_back(
          {server.id, server.group, true, false, server.phase,
           now_ - server.active_at > 2 ? 50 * (now_ - server.active_at) : kNever, 3000,
           50 * (now_ - server.running_since), held, on_gpu(server.promised), held});
      if (server.wants_since == 0) continue;
      RoomRequest request =
          server.phase == Phase::running
              ? allocation(server.id, server.lack())
              : resumption(server.id, server.lack(), server.phase == Phase::away ? 3 : 0);
      request.want.is_stalled = server.promised == 0;
      made.queue.push_back(request);
    }
    (by_budget_ ? made.budget : made.free) = on_gpu(by_budget_ ? kRoom : free);
    return made;
  }

  void obey(const Decision& decision) {
    Server& server = servers_.at(decision.occupant - 1);
    ASSERT_NE(decision.kind, Verdict::refuse) << "each fits when it is alone";
    if (decision.kind == Verdict::grant) {
      server.promised += total_of(decision.bytes);
      if (server.phase == Phase::away) server.phase = Phase::returning;
      if (server.lack() == 0) server.wants_since = 0;
      return;
    }
    ASSERT_TRUE(server.phase == Phase::running && now_ - server.active_at > 2) << "it is busy";
    if (roll(0, 9) == 0) {
      server.active_at = now_;
    } else {
      server.phase = Phase::leaving;
      server.wants_since = 0;
    }
  }

  std::mt19937 chance_;
  bool by_budget_;
  std::vector<Server> servers_;
  std::int64_t now_ = 0;
  std::int64_t longest_ = 0;
};

}  // namespace

TEST(Policy, NeitherDeadlocksNorStarvesInSimulation) {
  // Seven others may come first, twice, each with its least run and both moves.
  constexpr std::int64_t kLongestWait = 2L * 7 * 45;
#if defined(__SANITIZE_THREAD__) || defined(__SANITIZE_ADDRESS__)
  constexpr unsigned kSeeds = 2;  // A seed takes many times as long there.
#else
  constexpr unsigned kSeeds = 24;
#endif
  for (unsigned seed = 0; seed < kSeeds && !HasFailure(); ++seed)
    EXPECT_LT(Simulation(seed).run(2500), kLongestWait) << "seed " << seed;
}

}  // namespace vramp::test
