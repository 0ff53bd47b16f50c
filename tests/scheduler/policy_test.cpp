#include "scheduler/situations.hpp"

namespace vramp::test {
namespace {

/// With a budget of 100: "evict 2, take 10 of 3, grant 1 40".
std::string verdicts(const std::vector<Occupant>& occupants, const std::vector<RoomRequest>& queue,
                     const GpuBytes& free = {}, std::int64_t reserve = 0) {
  std::string all;
  Situation now{free, on_gpu(100), occupants, queue};
  now.reserve = reserve;
  for (const Decision& one : decide(now)) {
    all += all.empty() ? "" : ", ";
    if (one.kind == Verdict::preempt) all += "preempt: ";
    if (one.may_stay) {
      all += text("take {} of {}", total_of(one.bytes), one.occupant);
      continue;
    }
    const char* const verb = one.kind == Verdict::refuse ? "refuse" : "evict";
    all += one.kind == Verdict::grant ? text("grant {} {}", one.occupant, total_of(one.bytes))
                                      : text("{} {}", verb, one.occupant);
  }
  return all;
}

}  // namespace

TEST(Policy, ParksBundlesAndThenSuspendsTheLeastRecentlyUsed) {
  Occupant bundle = tenant(4, 10, 1);
  bundle.is_bundle = true;
  const std::vector occupants{tenant(1, 0), tenant(2, 30, 500), tenant(3, 30, 900), bundle,
                              tenant(5, 30)};
  EXPECT_EQ(verdicts(occupants, {allocation(1, 10)}), "evict 4");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 40)}), "evict 4, evict 3");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 100)}), "evict 4, evict 3, evict 2");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 100, 0)}), "refuse 1");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 101)}), "refuse 1");
}

TEST(Policy, SparesThePinnedTheNewlyWokenAndAGroupWithABusyMember) {
  std::vector occupants{tenant(1, 0), tenant(2, 90, kFinishedIdleMs - 1), asleep(3, 50)};
  occupants[1].running_ms = kLeastRunMs - 1;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50)}), "");
  occupants[0].priority = 1;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50)}), "evict 2");
  occupants[0].priority = 0;
  occupants[1].idle_ms = kFinishedIdleMs;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50)}), "evict 2");
  occupants[1] = tenant(2, 90, 99'000);
  EXPECT_EQ(verdicts(occupants, {}), "evict 2");
  occupants.push_back(tenant(4, 0));
  occupants.back().group = 2;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50)}), "");
  occupants.back().idle_ms = 0;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50)}), "evict 2, evict 4");
  occupants.back().is_evictable = false;
  EXPECT_EQ(verdicts(occupants, {resumption(3, 50), allocation(1, 50)}), "refuse 1");
}

TEST(Policy, KeepsTheQueueButLetsSmallAllocationsAndNoHopelessResumeHoldItUp) {
  const std::vector occupants{asleep(1, 60), asleep(2, 10), tenant(3, 80)};
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60), resumption(2, 10), allocation(3, 5)}),
            "grant 3 5");
  EXPECT_EQ(verdicts(occupants, {resumption(1, 600), resumption(2, 10)}), "grant 2 10");
}

TEST(Policy, KeepsNobodyBehindAWaitForALongJobAndServesFirstWhatCannotBeSuspended) {
  std::vector occupants{asleep(1, 60), asleep(2, 10), tenant(3, 80)};
  occupants[2].busy_ms = kLongBusyMs;
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60), resumption(2, 10)}), "grant 2 10");
  RoomRequest capturing = allocation(2, 40);
  capturing.want.is_urgent = true;
  EXPECT_EQ(verdicts({tenant(1, 48, 0), tenant(2, 48)}, {allocation(1, 40), capturing}), "evict 1");
}

TEST(Policy, GivesAResumeThePiecesAsTheyComeButNeverLessThanItsContext) {
  std::vector occupants{asleep(1, 60), tenant(2, 80, 0)};
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60, 5)}), "evict 2, grant 1 20");
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60, 25)}), "evict 2");
  RoomRequest careful = resumption(1, 60, 5);
  careful.want.margin = on_gpu(3);
  EXPECT_EQ(verdicts(occupants, {careful}, on_gpu(7)), "evict 2");
  EXPECT_EQ(verdicts(occupants, {careful}, on_gpu(8)), "evict 2, grant 1 8");
}

TEST(Policy, RefusesNothingForWantOfRoomThatMayBeCountedTwice) {
  Situation now{{}, on_gpu(100), {tenant(1, 10), tenant(2, 40), tenant(3, 40)}, {}};
  for (Occupant& one : now.occupants) one.is_evictable = false;
  now.possibly_counted_twice = on_gpu(40);
  now.queue = {allocation(1, 50)};
  EXPECT_TRUE(decide(now).empty());
  now.queue = {allocation(1, 51)};
  EXPECT_EQ(decide(now).at(0).kind, Verdict::refuse);
}

TEST(Policy, EvictsNobodyForWantOfRoomThatMayBeCountedTwice) {
  // A command is resuming tenant 2, whose 40 are also still promised to the command's claim, 4.
  Situation now{
      {}, on_gpu(120), {tenant(1, 0), tenant(2, 40), tenant(3, 30, 500), tenant(4, 40)}, {}};
  now.occupants[3].is_evictable = false;
  now.possibly_counted_twice = on_gpu(40);
  now.has_one_offs = true;
  now.queue = {allocation(1, 30)};
  EXPECT_TRUE(decide(now).empty());
  now.queue = {allocation(1, 51)};
  EXPECT_EQ(decide(now).at(0).occupant, 3U);
}

TEST(Policy, EvictsOnlyForThePartOfALackThatIsCertain) {
  Situation now{
      {},
      on_gpu(120),
      {tenant(1, 0), tenant(2, 40), tenant(3, 20, 900), tenant(4, 40), tenant(5, 20, 500)},
      {allocation(1, 41)}};
  now.occupants[3].is_evictable = false;
  now.possibly_counted_twice = on_gpu(40);
  now.has_one_offs = true;
  const std::vector<Decision> decisions = decide(now);
  ASSERT_EQ(decisions.size(), 1U);
  EXPECT_EQ(decisions[0].occupant, 3U);
}

TEST(Policy, EvictsNoPartOfAGroupWhoseEvictionIsUnderWay) {
  Situation now{{}, on_gpu(100), {tenant(1, 0), tenant(2, 50, 500), tenant(3, 50, 500)}, {}};
  now.occupants[2].group = now.occupants[1].group;
  now.queue = {allocation(1, 100)};
  EXPECT_EQ(decide(now).size(), 2U);
  now.occupants[1].phase = Phase::leaving;
  EXPECT_TRUE(decide(now).empty());
}

TEST(Policy, TakesOnlyWhatIsLackingAndContextsLast) {
  const std::vector occupants{tenant(1, 0), divisible(2, 45, 900), divisible(3, 45, 500)};
  EXPECT_EQ(verdicts(occupants, {allocation(1, 10)}), "take 10 of 2");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50)}), "take 45 of 2, take 5 of 3");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 93)}), "evict 2, take 45 of 3");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 100)}), "evict 2, evict 3");
}

TEST(Policy, LeavesAContextThatWouldNotEndTheWaitForABusyProcess) {
  const std::vector occupants{asleep(1, 50), partly_parked(2, 0, 40, 900), divisible(3, 90)};
  EXPECT_EQ(verdicts(occupants, {resumption(1, 50)}), "");
  EXPECT_EQ(verdicts(occupants, {resumption(1, 5)}), "evict 2");
}

TEST(Policy, SharesAPartAmongAGroupUnlessAMemberCanOnlyGoWhole) {
  std::vector occupants{tenant(1, 0), divisible(2, 20, 900), divisible(3, 70, 900)};
  occupants[2].group = 2;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 10)}), "take 10 of 2, take 0 of 3");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 30)}), "take 20 of 2, take 10 of 3");
  occupants[2].divisible.reset();
  EXPECT_EQ(verdicts(occupants, {allocation(1, 10)}), "evict 2, evict 3");
}

TEST(Policy, TakesMoreFromASleeperAndAllOfItOnceItsTimeHasPassed) {
  std::vector occupants{tenant(1, 40), partly_parked(2, 55, 40, 900), asleep(3, 1)};
  EXPECT_EQ(verdicts(occupants, {}), "");
  EXPECT_EQ(verdicts(occupants, {resumption(3, 1)}), "take 1 of 2");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 1)}), "take 10 of 2");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 20), resumption(2, 40)}), "take 20 of 2");
  occupants[1].idle_ms = occupants[1].idle_limit_ms;
  EXPECT_EQ(verdicts(occupants, {}), "evict 2");
}

TEST(Policy, RefusesNothingThatAnEvictionUnderWayWillLeave) {
  std::vector occupants{tenant(1, 0), divisible(2, 95, 900)};
  occupants[1].phase = Phase::leaving;
  occupants[1].staying = on_gpu(90);
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50, 0)}), "");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 101, 0)}), "refuse 1");
}

TEST(Policy, EvictsNobodyElseForWhatALeavingVictimCanStillGive) {
  std::vector occupants{asleep(1, 60), divisible(2, 85, 900), tenant(3, 10, 0)};
  occupants[1].phase = Phase::leaving;
  occupants[1].staying = on_gpu(31);
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60)}), "");
  EXPECT_EQ(verdicts(occupants, {resumption(1, 91)}), "evict 3");
}

TEST(Policy, KeepsSleepersOutOfTheDriversReserve) {
  std::vector occupants{tenant(1, 0), divisible(2, 55, 900)};
  EXPECT_EQ(verdicts(occupants, {allocation(1, 20)}, on_gpu(15), 8), "take 13 of 2");
  EXPECT_EQ(verdicts(occupants, {}, on_gpu(0), 8), "");
  occupants[1] = partly_parked(2, 55, 10, 900);
  EXPECT_EQ(verdicts(occupants, {}, on_gpu(4), 8), "");
  EXPECT_EQ(verdicts(occupants, {}, on_gpu(3), 8), "take 5 of 2");
  EXPECT_EQ(verdicts({asleep(1, 900), occupants[1]}, {resumption(1, 900)}, on_gpu(3), 8),
            "take 5 of 2");

  // An allocation that fits still waits for them.
  EXPECT_EQ(verdicts(occupants, {allocation(1, 6)}, on_gpu(10), 8), "grant 1 6");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 7, 0)}, on_gpu(10), 8), "take 5 of 2");
  occupants[1].phase = Phase::leaving;
  occupants[1].staying = on_gpu(55);
  EXPECT_EQ(verdicts(occupants, {allocation(1, 7, 0)}, on_gpu(10), 8), "");
  EXPECT_EQ(verdicts({tenant(1, 0), asleep(2, 9)}, {allocation(1, 10)}, on_gpu(10), 8),
            "grant 1 10");

  occupants[1] = partly_parked(2, 1, 10, 900);
  EXPECT_EQ(verdicts(occupants, {}, on_gpu(0), 8), "evict 2");
}

TEST(Policy, GrantsAnOptionalRequestAtTheCostOfSleepersAloneAndOnlyIfAllStillFit) {
  const auto answers = [](const std::vector<Occupant>& others,
                          std::vector<RoomRequest> queue = {}) {
    Situation now{{}, on_gpu(100), others, std::move(queue)};
    now.occupants.push_back({.id = 9, .group = 9});
    now.optional_requests = {allocation(9, 10)};
    std::string all;
    for (const Decision& one : decide(now))
      all += text("{} {} ", one.occupant, total_of(one.bytes));
    return all;
  };
  EXPECT_EQ(answers({divisible(1, 85, 900)}), "9 10 ");
  EXPECT_EQ(answers({divisible(1, 86, 900)}), "");
  EXPECT_EQ(answers({divisible(1, 60, 900), partly_parked(2, 27, 30, 900)}), "2 7 ");
  EXPECT_EQ(answers({asleep(1, 90)}), "9 10 ");
  EXPECT_EQ(answers({asleep(1, 91)}), "");
  EXPECT_EQ(answers({asleep(1, 50), tenant(2, 60)}, {resumption(1, 50)}), "");

  // It costs a context, now or at the next turn, only if some context has to leave anyway.
  Occupant third = asleep(3, 9);
  third.context = on_gpu(8);
  EXPECT_EQ(answers({divisible(1, 83, 900), partly_parked(2, 0, 9, 900)}), "");
  EXPECT_EQ(answers({divisible(1, 83, 900), partly_parked(2, 0, 9, 900), third}), "2 5 ");
  EXPECT_EQ(answers({partly_parked(1, 60, 23, 900), divisible(2, 9)}), "");
  EXPECT_EQ(answers({partly_parked(1, 60, 20, 900), divisible(2, 9)}), "9 10 ");
  EXPECT_EQ(answers({divisible(1, 80, 900), third}), "");
}

TEST(Policy, GrantsAnOptionalRequestBesideAOneOffClaimOnlyFromFreeRoom) {
  Situation now{{}, on_gpu(100), {divisible(1, 60, 900), {.id = 9, .group = 9}}, {}};
  now.optional_requests = {allocation(9, 10)};
  now.has_one_offs = true;
  ASSERT_EQ(decide(now).size(), 1);
  EXPECT_EQ(decide(now).front().kind, Decision::Kind::grant);
  now.occupants.push_back(partly_parked(2, 27, 30, 900));
  now.free = on_gpu(8);
  EXPECT_TRUE(decide(now).empty());
  now.has_one_offs = false;
  EXPECT_FALSE(decide(now).empty());
}

TEST(Policy, EndsWhatIsOptionalIfThatLetsEveryContextStay) {
  Occupant worker = partly_parked(9, 0, 0, 0);
  worker.is_optional = true;
  worker.context = {};
  std::vector occupants{partly_parked(1, 60, 28, 900), divisible(2, 20, 900), worker};
  EXPECT_EQ(verdicts(occupants, {resumption(1, 28, 28)}), "evict 9, take 20 of 2");
  occupants[0] = asleep(1, 93);
  occupants[0].context = on_gpu(5);
  EXPECT_EQ(verdicts(occupants, {resumption(1, 93, 93)}), "evict 9, take 20 of 2");
  occupants.push_back(asleep(3, 9));
  occupants.back().context = on_gpu(5);
  EXPECT_EQ(verdicts(occupants, {resumption(1, 93, 93)}), "evict 2");
}

TEST(Policy, LeavesAHigherPriorityItsRoomBetweenCloseRequests) {
  std::vector occupants{asleep(1, 50), tenant(2, 90, kLeastRunMs - 1)};
  occupants[1].priority = 1;
  EXPECT_EQ(verdicts(occupants, {resumption(1, 50, 50)}), "");
  occupants[1].idle_ms = kLeastRunMs;
  EXPECT_EQ(verdicts(occupants, {resumption(1, 50, 50)}), "evict 2");
}

TEST(Policy, PreemptsOnlyALowerPriorityThatMayBePreempted) {
  std::vector occupants{asleep(1, 50), preemptible(2, 85)};
  EXPECT_EQ(verdicts(occupants, {resumption(1, 50, 20)}), "");
  occupants[0].priority = 1;
  EXPECT_EQ(verdicts(occupants, {resumption(1, 50, 20)}), "preempt: take 40 of 2");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 50, 0)}), "refuse 1");
  occupants[1].running_ms = 0;
  EXPECT_EQ(verdicts(occupants, {resumption(1, 50, 20)}), "preempt: take 40 of 2");
  for (const auto flag : {&Occupant::is_preemptible, &Occupant::is_evictable}) {
    occupants[1] = preemptible(2, 85);
    occupants[1].*flag = false;
    EXPECT_EQ(verdicts(occupants, {resumption(1, 50, 20)}), "");
  }
}

TEST(Policy, PreemptsAfterTheIdleTheLowestAndOnlyIfThatEndsTheWait) {
  std::vector occupants{asleep(1, 0), preemptible(2, 25, -1), preemptible(3, 25, -2),
                        divisible(4, 15, 900), preemptible(5, 15, 1)};
  EXPECT_EQ(verdicts(occupants, {allocation(1, 20)}), "evict 4");
  EXPECT_EQ(verdicts(occupants, {allocation(1, 30)}), "take 15 of 4, preempt: take 15 of 3");
  occupants[4].busy_ms = 0;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 90)}), "");  // It may wait for 5 without limit.
  occupants[4].priority = 0;
  EXPECT_EQ(verdicts(occupants, {allocation(1, 90)}), "take 15 of 4");
}

TEST(Policy, PreemptsAnEqualAfterItsSliceWhichASlowSwapLengthens) {
  std::vector occupants{asleep(1, 50), preemptible(2, 85)};
  const auto with = [&](std::int64_t slice_ms, std::int64_t swap_ms) {
    occupants[1].slice_ms = slice_ms;
    occupants[1].swap_ms = swap_ms;
    return verdicts(occupants, {resumption(1, 50, 20)});
  };
  EXPECT_EQ(with(kLongBusyMs + 1, 0), "");
  EXPECT_EQ(with(kLongBusyMs, kLongBusyMs / 4), "preempt: take 40 of 2");
  EXPECT_EQ(with(1, (kLongBusyMs / 4) + 1), "");
  occupants[0].priority = -1;
  EXPECT_EQ(with(1, 0), "");
}

TEST(Policy, ServesAHigherPriorityFirstAndEachGpuByItself) {
  std::vector occupants{asleep(1, 60), asleep(2, 60)};
  occupants[1].priority = 1;
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60), resumption(2, 60)}), "grant 2 60");

  occupants = {asleep(1, 60), asleep(2, 0), tenant(3, 80), asleep(4, 0)};
  const RoomRequest elsewhere{2, {.serial = 1, .bytes = {{"other", 5}}, .resumes = true}};
  const RoomRequest on_both{4, {.serial = 1, .bytes = {{"gpu", 5}, {"other", 5}}, .resumes = true}};
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60), elsewhere}), "grant 2 5");
  EXPECT_EQ(verdicts(occupants, {resumption(1, 60), on_both, elsewhere}), "");
}

TEST(Policy, KeepsNobodyBehindARequestThatWaitsForAHigherPriority) {
  std::vector occupants{asleep(1, 60), asleep(2, 10), tenant(3, 70, kLeastRunMs - 1)};
  const std::vector queue{resumption(1, 60), resumption(2, 10)};
  occupants[2].priority = 1;
  EXPECT_EQ(verdicts(occupants, queue), "grant 2 10");
  EXPECT_EQ(explain_waits({{}, on_gpu(100), occupants, queue}).at(0).reason,
            Wait::Reason::higher_priority);
  occupants[2].idle_ms = kLeastRunMs;
  EXPECT_THAT(verdicts(occupants, queue), testing::StartsWith("evict 3"));
}

TEST(Policy, SaysWhoWaitsForWhomAndWhy) {
  using enum Wait::Reason;
  Situation now{{}, on_gpu(100), {asleep(1, 60), asleep(2, 10), tenant(3, 70), tenant(4, 20)}, {}};
  now.occupants[3].is_evictable = false;
  const auto waits = [&](std::vector<RoomRequest> queue) {
    now.queue = std::move(queue);
    std::vector<std::pair<std::uint64_t, Wait::Reason>> all;
    for (const Wait& wait : explain_waits(now)) all.emplace_back(wait.for_whom, wait.reason);
    return all;
  };
  using testing::ElementsAre, testing::Pair;
  EXPECT_THAT(waits({resumption(1, 60), resumption(2, 10), allocation(3, 1)}),
              ElementsAre(Pair(3, busy), Pair(1, earlier_request)));
  EXPECT_THAT(waits({resumption(1, 81)}), ElementsAre(Pair(4, never_evicted)));
  now.occupants[2].running_ms = 0;
  EXPECT_THAT(waits({resumption(1, 60)}), ElementsAre(Pair(3, just_woken)));
  now.occupants[2].phase = Phase::leaving;
  EXPECT_THAT(waits({resumption(1, 60, 20)}), ElementsAre(Pair(3, leaving)));
  now.occupants.pop_back();
  EXPECT_THAT(waits({resumption(1, 101)}), ElementsAre(Pair(0, no_room)));
}

TEST(Policy, ANeighboursSuspensionDoesNotRaiseTheCeiling) {
  for (const bool is_evictable : {false, true}) {
    Situation there{on_gpu(50), {}, {tenant(1, 10), tenant(2, 40)}, {}};
    Situation away{on_gpu(90), {}, {tenant(1, 10), asleep(2, 40)}, {}};
    there.occupants[1].is_evictable = away.occupants[1].is_evictable = is_evictable;
    EXPECT_EQ(ceiling_for(there, 1, "gpu"), is_evictable ? 100 : 60);
    EXPECT_EQ(ceiling_for(away, 1, "gpu"), is_evictable ? 100 : 60);
  }
}

}  // namespace vramp::test
