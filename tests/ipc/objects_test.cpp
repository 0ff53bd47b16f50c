// Buffers, events, barriers, and the names of them all.

#include <future>

#include "ipc/ipc_support.hpp"
#include "support/native_cuda.hpp"

namespace vramp::test {

class SharedObjects : public OnEachDevice, protected OwnKeeper {};
VRAMP_ON_EACH_DEVICE(SharedObjects);

TEST_P(SharedObjects, ABufferIsTheSameMemoryWithItsType) {
  const ArrayType type{DType::f16, {2, 1}};
  const auto made = SharedBuffer::create("b", device(), type, Others::read);
  const auto opened = SharedBuffer::open("b", {.type = type});
  EXPECT_EQ(read_back(device(), opened.data(), opened.bytes()), std::string(4, '\0'));
  Stream stream(device());
  stream.upload(made.data(), bytes_of("abcd"));
  stream.synchronize();
  EXPECT_EQ(read_back(opened.device(), opened.data(), 4), "abcd");
  EXPECT_EQ(opened.type(), type);
  EXPECT_TRUE(opened.read_only() && !made.read_only());
  EXPECT_EQ(SharedBuffer::create("empty", device(), bytes_type(0)).bytes(), 0U);
}

TEST_P(SharedObjects, OnlyWhatIsFromCudaMallocIsPublished) {
  const Region region = Region::create(device(), 1);
  const auto publish = [](void* data, std::int64_t bytes) {
    return SharedBuffer::publish("p", data, bytes_type(bytes));
  };
  if (GetParam() == "host") {
    message_of(Errc::invalid_argument, [&] { publish(region.data(), 1); });
    return;
  }
  EXPECT_THAT(message_of(Errc::refused, [&] { publish(region.data(), 1); }),
              HasSubstr("not from cudaMalloc"));
  const CurrentContext context;
  CUdeviceptr start = 0;
  require_success(VRAMP_DRIVER(cuMemAlloc)(&start, 1000));
  void* const inside = reinterpret_cast<void*>(start + 10);
  EXPECT_THAT(message_of(Errc::invalid_argument, [&] { publish(inside, 991); }),
              HasSubstr("has 990"));
  std::optional published = publish(inside, 990);
  const auto opened = SharedBuffer::open("p");
  EXPECT_EQ(opened.data(), inside);
  published.reset();
  EXPECT_THAT(object_names(), ElementsAre());
  require_success(VRAMP_DRIVER(cuMemFree)(start));
}

TEST_P(SharedObjects, AnEventOrdersOneStreamAfterAnother) {
  const auto buffer = SharedBuffer::create("b", device(), bytes_type(kMiB));
  auto ours = SharedEvent::create("e");
#ifdef __SANITIZE_THREAD__  // It takes one word that is mapped twice for two words.
  auto& theirs = ours;
#else
  auto theirs = SharedEvent::open("e");
#endif
  Stream first(device());
  Stream second(device());
  const Region copy = Region::create(device(), kMiB);
  message_of(Errc::timed_out, [&] { theirs.wait(second, 1, at_once()); });
  EXPECT_TRUE(second.done());
  for (char round = 1; round < 20; ++round) {
    first.fill(buffer.data(), static_cast<std::byte>(round), kMiB);
    theirs.wait(second, ours.record(first));
    second.copy(copy.data(), buffer.data(), kMiB);
    ours.synchronize(theirs.record(second));
    EXPECT_TRUE(read_back(device(), copy.data(), kMiB) == std::string(kMiB, round));
  }
  EXPECT_EQ(ours.count(), 38U);
}

class Names : public testing::Test, protected OwnKeeper {};

TEST_F(Names, AnEventHoldsAStreamAndNotItsCaller) {
  auto event = SharedEvent::create("e");
  HeldStream held;
  const Stream idle(Device::open("host"));
  const Stream following(Device::open("host"));
  event.record(held.stream);
  event.record(idle);
  event.wait(following, 2);
  message_of(Errc::timed_out,
             [&] { following.synchronize(Deadline::after(std::chrono::milliseconds(20))); });
  message_of(Errc::timed_out, [&] { event.synchronize(0, at_once()); });
  EXPECT_FALSE(event.done());
  held.lift();
  following.synchronize();
  EXPECT_TRUE(event.done());
}

TEST_F(Names, GoWithTheLastUserOrWhenDropped) {
  std::optional creator = SharedEvent::create("passing");
  SharedEvent::create("kept", {.lifetime = Lifetime::until_dropped}).record();
  std::optional user = SharedEvent::open("passing");
  creator.reset();
  EXPECT_THAT(object_names(), ElementsAre("kept", "passing"));
  user.reset();
  EXPECT_THAT(object_names(), ElementsAre("kept"));
  EXPECT_THAT(names(), ElementsAre());
  auto kept = SharedEvent::open("kept");
  drop("kept");
  EXPECT_THAT(message_of(Errc::not_found, [] { SharedEvent::open("kept"); }),
              HasSubstr("no event named 'kept'"));
  EXPECT_EQ(kept.record(), 2U);
}

TEST_F(Names, AreNotTakenTwiceNorForAnotherKind) {
  const auto model = folder.write("m.safetensors", model_file({{"w", "weights"}}));
  load(model, "m", Device::open("host"));
  const auto barrier = Barrier::create("b", 2);
  EXPECT_THAT(message_of(Errc::already_exists, [] { Barrier::create("b", 2); }),
              HasSubstr("there is a barrier (for 2) named 'b' already"));
  EXPECT_EQ(Barrier::create("b", 2, {.exist_ok = true}).parties(), 2U);
  message_of(Errc::wrong_type, [] { Barrier::create("b", 3, {.exist_ok = true}); });
  message_of(Errc::wrong_type, [] { SharedEvent::open("b"); });
  message_of(Errc::wrong_type, [] { attach("b"); });
  message_of(Errc::wrong_type, [] { SharedBuffer::open("m"); });
  message_of(Errc::already_exists, [] { SharedEvent::create("m"); });
  message_of(Errc::already_exists, [&] { load(model, "b", Device::open("host")); });
  message_of(Errc::invalid_argument, [] { SharedEvent::create(""); });
  message_of(Errc::invalid_argument, [] { Barrier::create("none", 0); });
}

TEST_F(Names, CanBeWaitedForAndAreMadeOnceInARace) {
  EXPECT_THAT(message_of(Errc::timed_out,
                         [] {
                           Barrier::open(
                               "b", {.wait = true,
                                     .deadline = Deadline::after(std::chrono::milliseconds(500))});
                         }),
              HasSubstr("a process to create 'b'"));
  std::vector<std::future<void>> others;
  others.push_back(
      std::async(std::launch::async, [] { Barrier::open("b", {.wait = true}).wait(); }));
  while (others.size() < 6)
    others.push_back(
        std::async(std::launch::async, [] { Barrier::create("b", 6, {.exist_ok = true}).wait(); }));
  for (auto& other : others) other.get();
  EXPECT_THAT(object_names(), ElementsAre());
}

TEST_F(Names, OutliveTheKeeperWhichIsOffTheDataPath) {
  std::optional writer = ChannelWriter::create("c", Device::open("host"), bytes_type(1));
  std::optional reader = ChannelReader::open("c");
  const pid_t keeper = pid();
  kill(keeper, SIGSTOP);
  writer->borrow().publish(1);
  EXPECT_EQ(reader->borrow().info().sequence, 1U);
  kill(keeper, SIGCONT);
  kill_keeper();
  ChannelReader::open("c");
  writer.reset();
  EXPECT_THAT(object_names(), ElementsAre("c"));
  reader.reset();
  EXPECT_THAT(object_names(), ElementsAre());
}

TEST_F(Names, AReadOnlyBufferFaultsAtAWrite) {
  const auto made = SharedBuffer::create("b", Device::open("host"), bytes_type(1), Others::read);
  const auto opened = SharedBuffer::open("b");
  const Descriptor zeros = Descriptor::open("/dev/zero", O_RDONLY);
  EXPECT_EQ(read(zeros.get(), made.data(), 1), 1);
  EXPECT_EQ(read(zeros.get(), opened.data(), 1), -1);
}

class Barriers : public testing::Test, protected OwnKeeper {};

TEST_F(Barriers, HoldEachRoundUntilAllHaveComeWhileWaitsTimeOut) {
  constexpr int kRounds = 1000;
  auto barrier = Barrier::create("b", 3);
  std::atomic<int> arrivals{0};
  const auto play = [&](Barrier own, std::chrono::microseconds patience) {
    for (int round = 1; round <= kRounds; ++round) {
      ++arrivals;
      while (failure_of([&] { own.wait(Deadline::after(patience)); })) {
      }
      if (arrivals < 3 * round) return false;
    }
    return true;
  };
  auto sharing = std::async(std::launch::async, play, barrier, std::chrono::microseconds(30));
  auto apart =
      std::async(std::launch::async, play, Barrier::open("b"), std::chrono::microseconds(200));
  EXPECT_TRUE(play(barrier, std::chrono::hours(1)) && sharing.get() && apart.get());
}

TEST_F(Barriers, DoNotCountAWaitThatHasEnded) {
  auto barrier = Barrier::create("b", 2);
  message_of(Errc::timed_out, [&] { barrier.wait(at_once()); });
  message_of(Errc::interrupted,
             [&] { barrier.wait(Deadline().or_when([] { return true; }), WaitMode::spin); });
  message_of(Errc::timed_out, [&] { barrier.wait(at_once()); });
}

TEST_F(Barriers, AreCanceledUntilResetButNotForARoundThatHasPassed) {
  auto barrier = Barrier::create("b", 2);
  auto other = Barrier::open("b");
  // The waiter gets to look only after all of `meanwhile`.
  const auto wait_through = [&](const std::function<void()>& meanwhile) {
    bool done = false;
    barrier.wait(Deadline().or_when([&] {
      if (!std::exchange(done, true)) meanwhile();
      return false;
    }));
  };
  message_of(Errc::canceled, [&] { wait_through([&] { other.cancel(); }); });
  message_of(Errc::canceled, [&] { other.wait(); });
  other.reset();
  message_of(Errc::canceled, [&] {
    wait_through([&] {
      other.cancel();
      other.reset();
    });
  });
  EXPECT_NO_THROW(wait_through([&] {
    other.wait();
    other.cancel();
    other.reset();
  }));
}

}  // namespace vramp::test
