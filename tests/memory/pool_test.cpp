#include "support/fresh_device.hpp"

namespace vramp::test {

using Pools = OnFreshDevice;
VRAMP_ON_EACH_DEVICE(Pools);

TEST_P(Pools, AlignEveryBlockAndCountItRounded) {
  const Stream stream(device());
  for (const std::size_t bytes : {1UL, 255UL, 257UL, kMiB + 1}) {
    for (const StreamView on : {StreamView(stream), StreamView()}) {
      void* block = manager().allocate(bytes, on);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(block) % 256, 0U);
      EXPECT_EQ(manager().statistics().live, round_up(bytes, 256));
      EXPECT_FALSE(manager().deallocate(block, on));
    }
  }
  EXPECT_EQ(manager().statistics().peak, kMiB + 256);
}

TEST_P(Pools, GiveBadRequestsADefinedAnswerAndStayUsable) {
  const Stream stream(device());
  const Stream other(device());
  for (const StreamView on : {StreamView(stream), StreamView()}) {
    auto* block = static_cast<std::byte*>(manager().allocate(1000, on));
    EXPECT_FALSE(manager().deallocate(manager().allocate(kMiB, on), on));
    EXPECT_EQ(manager().allocate(0, on), nullptr);
    EXPECT_FALSE(manager().deallocate(nullptr, on));
    for (const std::size_t bytes : {SIZE_MAX, SIZE_MAX - 255, SIZE_MAX / 2, 1UL << 46U}) {
      const OutOfMemory error = out_of_memory_from([&] { manager().allocate(bytes, on); });
      EXPECT_EQ(error.needed(), bytes);
      EXPECT_EQ(error.limit(), Limit::device);
      EXPECT_THROW(manager().reserve(bytes), OutOfMemory);
    }
    int elsewhere = 0;
    EXPECT_EQ(manager().deallocate(&elsewhere, on), Errc::not_allocated);
    EXPECT_EQ(manager().deallocate(block + 256, on), Errc::not_allocated);
    EXPECT_EQ(manager().statistics().live, 1024U);
    EXPECT_FALSE(manager().deallocate(block, on));
    EXPECT_EQ(manager().deallocate(block, on), Errc::not_allocated);
    EXPECT_EQ(manager().deallocate(block, other), Errc::not_allocated);
    EXPECT_EQ(manager().statistics().live, 0U);
  }
}

TEST_P(Pools, RefuseAnotherDevicesStream) {
  const Stream foreign(Device::open("host"));
  EXPECT_THAT(message_of(Errc::invalid_argument, [&] { manager().allocate(1, foreign); }),
              HasSubstr("cannot order memory"));
  void* block = manager().allocate(1, {});
  EXPECT_EQ(manager().deallocate(block, foreign), Errc::invalid_argument);
  EXPECT_FALSE(manager().deallocate(block, {}));
}

TEST_P(Pools, ServeTheirWholeMaximumAtOnce) {
  install_with({.base = OwnPool{.initial = 256 * kMiB, .maximum = kGiB}});
  EXPECT_EQ(manager().statistics().reserved, 256 * kMiB);
  EXPECT_EQ(manager().statistics().largest_free, 256 * kMiB);
  Stream stream(device());
  auto* block = static_cast<std::byte*>(manager().allocate(kGiB, stream));
  write(block + kGiB - 3, "end");
  EXPECT_TRUE(holds(block + kGiB - 3, "end"));
  EXPECT_EQ(manager().statistics().reserved, kGiB);
}

TEST_P(Pools, FitOnTwoStreamsWhatFitsOnOne) {
  constexpr std::size_t kBytes = 12 * kMiB;
  install_with({.hard_limit = 16 * kMiB});
  std::array streams{Stream(device()), Stream(device())};
  for (std::size_t turn = 0; turn < 6; ++turn) {
    Stream& first = streams[turn % 2];
    Stream& second = streams[1 - (turn % 2)];
    void* earlier = manager().allocate(kBytes, first);
    keep_writing(first, earlier, kBytes, 'a');
    EXPECT_FALSE(manager().deallocate(earlier, first));

    void* later = manager().allocate(kBytes, second);
    second.fill(later, std::byte{'b'}, kBytes);
    second.synchronize();
    first.synchronize();
    EXPECT_TRUE(holds(later, std::string(kBytes, 'b')));
    EXPECT_FALSE(manager().deallocate(later, second));
  }
}

TEST_P(Pools, WaitForTheWorkOfADestroyedStream) {
  constexpr std::size_t kBytes = 8 * kMiB;
  install_with({.hard_limit = kBytes + (2 * kMiB)});
  Event over(device());
  void* survivor = nullptr;
  {
    Stream doomed(device());
    void* earlier = manager().allocate(kBytes, doomed);
    survivor = manager().allocate(100, doomed);
    keep_writing(doomed, earlier, kBytes, 'a');
    doomed.record(over);
    EXPECT_FALSE(manager().deallocate(earlier, doomed));
  }
  void* later = manager().allocate(kBytes, {});
  write(later, std::string(kBytes, 'b'));
  over.synchronize();
  EXPECT_TRUE(holds(later, std::string(kBytes, 'b')));
  EXPECT_FALSE(manager().deallocate(survivor, {}));
}

TEST_P(Pools, GrowByNoMoreThanALargeRequestLacks) {
  const Stream stream(device());
  void* first = manager().allocate(600 * kMiB, stream);
  void* second = manager().allocate(400 * kMiB, stream);  // The fake GPU has 1024 MiB.
  EXPECT_EQ(manager().statistics().reserved, 1000 * kMiB);
  EXPECT_FALSE(manager().deallocate(first, stream));
  EXPECT_FALSE(manager().deallocate(second, stream));
  manager().allocate(1010 * kMiB, stream);
  EXPECT_EQ(manager().statistics().reserved, 1010 * kMiB);
}

TEST_P(Pools, ServeALargeRequestFromScatteredMemory) {
  constexpr std::size_t kLimit = kGiB;
  constexpr std::size_t kBlock = 64 * kMiB;
  install_with({.hard_limit = kLimit});
  Stream stream(device());
  void* small = manager().allocate(100, stream);  // It must not push the others off their pieces.
  std::vector<std::byte*> blocks;
  while (blocks.size() < (kLimit / kBlock) - 1)
    blocks.push_back(static_cast<std::byte*>(manager().allocate(kBlock, stream)));
  for (std::size_t i = 0; i < blocks.size(); ++i) {
    stream.fill(blocks[i], static_cast<std::byte>('a' + i), kMiB);
    if (i % 2 == 0) {
      EXPECT_FALSE(manager().deallocate(blocks[i], stream));
    }
  }
  EXPECT_LT(manager().statistics().largest_free, 2 * kBlock);

  const std::size_t bytes = kLimit / 100 * 45;
  auto* large = static_cast<std::byte*>(manager().allocate(bytes, stream));
  for (std::size_t at = 0; at < bytes; at += 8 * kMiB) stream.fill(large + at, std::byte{0}, 1);
  stream.synchronize();
  EXPECT_LE(manager().statistics().reserved, kLimit);
  for (std::size_t i = 1; i < blocks.size(); i += 2)
    EXPECT_TRUE(holds(blocks[i], std::string(kMiB, static_cast<char>('a' + i))));
  EXPECT_FALSE(manager().deallocate(small, stream));
}

TEST_P(Pools, TrimAllButThePiecesInUse) {
  Stream stream(device());
  void* kept = manager().allocate(100, stream);
  void* large = manager().allocate(40 * kMiB, stream);
  write(kept, "kept");
  keep_writing(stream, large, 40 * kMiB, 'a');
  EXPECT_FALSE(manager().deallocate(large, stream));
  const std::size_t before = manager().statistics().reserved;
  EXPECT_EQ(manager().trim(), before - (2 * kMiB));
  EXPECT_TRUE(stream.done());
  EXPECT_TRUE(holds(kept, "kept"));
  EXPECT_FALSE(manager().deallocate(kept, stream));
  manager().trim();
  EXPECT_EQ(manager().statistics().reserved, 0U);
}

TEST_P(Pools, WithNoStreamWaitAndGiveMemoryBackDownToTheInitialSize) {
  install_with({.hard_limit = 128 * kMiB, .base = OwnPool{.initial = 8 * kMiB}});
  Stream stream(device());
  void* block = manager().allocate(32 * kMiB, {});
  keep_writing(stream, block, 32 * kMiB, 'a');
  EXPECT_FALSE(manager().deallocate(block, {}));
  EXPECT_TRUE(stream.done());
  EXPECT_EQ(manager().statistics().reserved, 8 * kMiB);
}

TEST_P(Pools, DoNotGrowWhenOneStreamAllocatesAndAnotherFrees) {
  const Stream producer(device());
  const Stream consumer(device());
  for (int frame = 0; frame < 200; ++frame) {
    EXPECT_FALSE(manager().deallocate(manager().allocate(4 * kMiB, producer), consumer));
    EXPECT_FALSE(manager().deallocate(manager().allocate(1000, consumer), consumer));
    consumer.synchronize();
  }
  EXPECT_LE(manager().statistics().reserved, 64 * kMiB);
  EXPECT_EQ(manager().statistics().peak, 4 * kMiB);
}

TEST_P(Pools, DoNotGrowWithShortLivedStreams) {
  for (int request = 0; request < 100; ++request) {
    const Stream stream(device());
    EXPECT_FALSE(manager().deallocate(manager().allocate(4 * kMiB, stream), stream));
  }
  EXPECT_LE(manager().statistics().reserved, 32 * kMiB);
}

TEST_P(Pools, GiveUpAWaitAtTheDeadline) {
  constexpr std::size_t kBytes = 64 * kMiB;
  install_with({.hard_limit = kBytes});
  Stream stream(device());
  void* block = manager().allocate(kBytes, stream);
  const auto interrupted = Deadline().or_when([] { return true; });
  // Only a wait can time out, and the work may be over before the request looks.
  EXPECT_TRUE(eventually([&] {
    for (int i = 0; i < 10; ++i) stream.fill(block, std::byte{1}, kBytes);
    EXPECT_FALSE(manager().deallocate(block, stream));
    try {
      block = manager().allocate(kBytes, {}, {.deadline = interrupted});
      return false;
    } catch (const Error& error) {
      return error.code() == Errc::interrupted;
    }
  }));
  EXPECT_EQ(manager().statistics().live, 0U);
  EXPECT_NE(manager().allocate(kBytes, {}), nullptr);
}

TEST_P(Pools, RefuseAForkedChild) {
  Manager& parents = manager();
  const Stream stream(device());
  void* block = parents.allocate(100, stream);
  EXPECT_FALSE(parents.deallocate(parents.allocate(100, stream), stream));
  EXPECT_TRUE(passes_in_child([&] {
    message_of(Errc::forked, [&] { parents.allocate(100, stream); });
    EXPECT_EQ(parents.deallocate(block, stream), Errc::forked);
    message_of(Errc::forked, [&] { std::ignore = parents.statistics(); });
  }));
  EXPECT_FALSE(parents.deallocate(block, stream));
}

}  // namespace vramp::test
