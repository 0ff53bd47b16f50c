#include <future>

#include "support/fresh_device.hpp"

namespace vramp::test {

class Limits : public OnFreshDevice {
 protected:
  void install_calling(FailureCallback callback, const ManagerOptions& options) {
    install(device(), {options, std::make_shared<const FailureCallback>(std::move(callback))});
  }
};
VRAMP_ON_EACH_DEVICE(Limits);

TEST_P(Limits, HoldToTheByte) {
  install_with({.hard_limit = (5 * kMiB) + 512});
  const Stream stream(device());
  manager().allocate(5 * kMiB, stream);
  void* last = manager().allocate(512, {});
  const OutOfMemory error = out_of_memory_from([&] { manager().allocate(1, stream); });
  EXPECT_EQ(error.limit(), Limit::hard_limit);
  EXPECT_EQ(error.available(), 0U);
  EXPECT_THAT(error.what(), AllOf(HasSubstr("the hard limit of 5.0 MiB leaves 0 B"),
                                  HasSubstr("The device itself has")));
  EXPECT_FALSE(manager().deallocate(last, stream));
  EXPECT_NE(manager().allocate(512, stream), nullptr);
}

TEST_P(Limits, AreToldFromEachOtherAndFromAFullDevice) {
  install_with({.base = OwnPool{.maximum = 8 * kMiB}});
  const OutOfMemory error = out_of_memory_from([&] { manager().allocate(9 * kMiB, {}); });
  EXPECT_EQ(error.limit(), Limit::pool_maximum);
  EXPECT_THAT(error.what(), HasSubstr("needs 9.0 MiB on " + device().name() +
                                      ", and the pool's maximum of 8.0 MiB"));

  const auto unlimited = fresh_device(GetParam());
  const OutOfMemory full = out_of_memory_from(
      [&] { Manager::of(*unlimited).allocate(unlimited->memory().total + kGiB, {}); });
  EXPECT_EQ(full.limit(), Limit::device);
  EXPECT_THAT(full.what(), HasSubstr("the device is full"));
}

TEST_P(Limits, SayWhenTheRestIsScattered) {
  install_with({.hard_limit = 8 * kMiB});
  const Stream stream(device());
  std::vector<void*> blocks;
  while (blocks.size() < 16) blocks.push_back(manager().allocate(kMiB / 2, stream));
  for (std::size_t i = 0; i < blocks.size(); i += 2)
    EXPECT_FALSE(manager().deallocate(blocks[i], stream));
  EXPECT_THAT(out_of_memory_from([&] { manager().allocate(3 * kMiB, stream); }).what(),
              HasSubstr("scattered"));
  EXPECT_NE(manager().allocate(kMiB / 2, stream), nullptr);
}

TEST_P(Limits, CountBlocksFromBeforeTheInstallation) {
  const Stream stream(device());
  void* first = manager().allocate(6 * kMiB, stream);
  void* second = manager().allocate(6 * kMiB, stream);
  install_with({.hard_limit = 8 * kMiB});
  EXPECT_THROW(manager().allocate(1, stream), OutOfMemory);
  EXPECT_FALSE(manager().deallocate(first, stream));
  EXPECT_THROW(manager().allocate(6 * kMiB, stream), OutOfMemory);
  EXPECT_FALSE(manager().deallocate(second, stream));
  EXPECT_NE(manager().allocate(8 * kMiB, stream), nullptr);
}

TEST_P(Limits, ShrinkAPoolThatWasInUse) {
  const Stream stream(device());
  void* earlier = manager().allocate(32 * kMiB, stream);
  EXPECT_FALSE(manager().deallocate(manager().allocate(32 * kMiB, stream), stream));
  install_with({.base = OwnPool{.maximum = 8 * kMiB}});
  EXPECT_EQ(manager().statistics().reserved, 32 * kMiB);
  EXPECT_FALSE(manager().deallocate(earlier, stream));
  for (const std::size_t bytes : {16 * kMiB, SIZE_MAX}) {
    EXPECT_EQ(out_of_memory_from([&] { manager().allocate(bytes, stream); }).limit(),
              Limit::pool_maximum);
  }
}

TEST_P(Limits, FailNoThreadWhoseShareFits) {
  install_with({.hard_limit = 128 * kMiB});
  Manager& shared = manager();
  const auto churn = [&](std::size_t seed) {
    Stream stream(device());
    for (std::size_t round = seed; round < 2000; ++round) {
      void* block = shared.allocate(2 * kMiB * (1 + (round * 7 % 15)), stream,
                                    {.tag = round % 3 == 0 ? "w" : ""});
      stream.fill(block, std::byte{1}, 256);
      EXPECT_FALSE(shared.deallocate(block, stream));
    }
  };
  std::vector<std::future<void>> running;
  while (running.size() < 4)
    running.push_back(std::async(std::launch::async, churn, running.size()));
  for (auto& thread : running) EXPECT_NO_THROW(thread.get());
}

TEST_P(Limits, AreNeverPassedByRacingThreads) {
  constexpr std::size_t kBlocks = 32;
  install_with({.hard_limit = kBlocks * 64 * kKiB});
  Manager& shared = manager();
  std::atomic<std::size_t> held{0};
  const auto take_all = [&] {
    const Stream stream(device());
    for (int round = 0; round < 50; ++round) {
      std::vector<void*> blocks;
      try {
        while (blocks.size() <= kBlocks) {
          blocks.push_back(shared.allocate(64 * kKiB, stream));
          EXPECT_LE(++held, kBlocks);
        }
      } catch (const OutOfMemory& error) {
        EXPECT_EQ(error.limit(), Limit::hard_limit);
      }
      held -= blocks.size();
      for (void* block : blocks) EXPECT_FALSE(shared.deallocate(block, stream));
    }
  };
  std::vector<std::future<void>> running;
  while (running.size() < 4) running.push_back(std::async(std::launch::async, take_all));
  for (auto& thread : running) thread.get();
  EXPECT_EQ(shared.statistics().live, 0U);
  EXPECT_EQ(shared.statistics().peak, kBlocks * 64 * kKiB);
}

TEST_P(Limits, LeaveAReservationItsBytes) {
  install_with({.hard_limit = 8 * kMiB});
  const Stream stream(device());
  std::optional<Reservation> reservation = manager().reserve(6 * kMiB);
  manager().allocate(2 * kMiB, stream);
  EXPECT_THROW(manager().allocate(1, stream), OutOfMemory);
  EXPECT_THROW(manager().reserve(1), OutOfMemory);

  void* first = reservation->allocate(1, stream);
  void* second = reservation->allocate(4 * kMiB, stream);
  EXPECT_EQ(reservation->remaining(), (2 * kMiB) - 256);
  EXPECT_EQ(manager().deallocate(static_cast<std::byte*>(second) + (4 * kMiB), stream),
            Errc::not_allocated);
  for (const std::size_t bytes : {2 * kMiB, SIZE_MAX})
    message_of(Errc::invalid_argument, [&] { reservation->allocate(bytes, stream); });
  write(second, "mine");
  EXPECT_FALSE(reservation->deallocate(first, 1, stream));

  reservation.reset();
  EXPECT_EQ(manager().statistics().live, 6 * kMiB);
  EXPECT_TRUE(holds(second, "mine"));
  EXPECT_EQ(manager().reserve(0).allocate(0, stream), nullptr);
}

TEST_P(Limits, TellTheCallbackAndRetryWhenItHasMadeRoom) {
  std::vector<AllocationFailure> told;
  std::vector<void*> cache;
  install_calling(
      [&](const AllocationFailure& failure) {
        told.push_back(failure);
        EXPECT_FALSE(manager().deallocate(cache.back(), {}));
        cache.pop_back();
        return true;
      },
      {.hard_limit = 8 * kMiB});
  while (cache.size() < 4) cache.push_back(manager().allocate(2 * kMiB, {}));
  EXPECT_NE(manager().allocate(3 * kMiB, {}), nullptr);
  using testing::FieldsAre;
  EXPECT_THAT(
      told, ElementsAre(FieldsAre(&device(), 3 * kMiB, 8 * kMiB, 8 * kMiB, Limit::hard_limit, 0),
                        FieldsAre(&device(), 3 * kMiB, 6 * kMiB, 6 * kMiB, Limit::hard_limit, 1)));
}

TEST_P(Limits, BoundTheRetriesAndDoNotNestTheCallback) {
  int calls = 0;
  bool retry = true;
  install_calling(
      [&](const AllocationFailure& /*failure*/) {
        ++calls;
        EXPECT_THROW(manager().allocate(4 * kMiB, {}), OutOfMemory);
        return retry;
      },
      {.hard_limit = 2 * kMiB});
  EXPECT_THROW(manager().allocate(4 * kMiB, {}), OutOfMemory);
  EXPECT_EQ(calls, kMostRetries);
  retry = false;
  EXPECT_THROW(manager().allocate(4 * kMiB, {}), OutOfMemory);
  EXPECT_EQ(calls, kMostRetries + 1);
  EXPECT_FALSE(installation_state(device()).failure_callback_panicked);
}

TEST_P(Limits, ContainACallbackThatThrows) {
  install_calling(
      [](const AllocationFailure& /*failure*/) -> bool { throw std::logic_error("a bug"); },
      {.hard_limit = 2 * kMiB});
  EXPECT_THROW(manager().allocate(4 * kMiB, {}), OutOfMemory);
  EXPECT_TRUE(installation_state(device()).failure_callback_panicked);
  EXPECT_NE(manager().allocate(kMiB, {}), nullptr);
}

}  // namespace vramp::test
