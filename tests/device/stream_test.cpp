// The conformance suite for streams and events.

#include <thread>

#include "base/descriptor.hpp"
#include "base/sizes.hpp"
#include "device/pinned_buffer.hpp"
#include "support/support.hpp"

namespace vramp::test {

class Streams : public OnEachDevice {
 protected:
  /// Enough work that whatever is queued next cannot have run yet when the call returns.
  static void keep_busy(Stream& stream, const Region& region) {
    for (int i = 0; i < 16; ++i) stream.fill(region.data(), std::byte{'-'}, region.size());
  }
};
VRAMP_ON_EACH_DEVICE(Streams);

TEST_P(Streams, RunWorkInOrder) {
  const Region region = Region::create(device(), 8 * kMiB);
  const PinnedBuffer pinned(device(), 9);
  Stream stream(device());
  keep_busy(stream, region);
  stream.upload(region.data() + 1, bytes_of("abc"));
  stream.copy(region.data() + 5, region.data() + 1, 3);
  stream.fill(region.data() + 2, std::byte{'x'}, 1);
  stream.download(pinned.bytes(), region.data());
  stream.synchronize();
  EXPECT_TRUE(stream.done());
  EXPECT_EQ(std::string_view(reinterpret_cast<char*>(pinned.bytes().data()), 9), "-axc-abc-");
}

TEST_P(Streams, DoNothingForNoBytes) {
  Stream stream(device());
  stream.upload(nullptr, {});
  stream.download({}, nullptr);
  stream.copy(nullptr, nullptr, 0);
  stream.fill(nullptr, std::byte{}, 0);
  EXPECT_TRUE(stream.done());
}

TEST_P(Streams, WaitForWhereAnEventWasAtTheTime) {
  const Region region = Region::create(device(), 8 * kMiB);
  Stream producer(device());
  Stream consumer(device());
  Stream idle(device());
  Event produced(device());
  keep_busy(producer, region);
  producer.fill(region.data(), std::byte{'p'}, 4);
  producer.record(produced);
  consumer.wait(produced);
  idle.record(produced);
  consumer.copy(region.data() + 4, region.data(), 4);
  consumer.synchronize(Deadline::after(std::chrono::minutes(1)));
  EXPECT_EQ(read_back(device(), region.data(), 9), "pppppppp-");
}

TEST_P(Streams, AnEventThatWasNeverRecordedIsReached) {
  const Event event(device());
  Stream stream(device());
  stream.wait(event);
  stream.synchronize();
  event.synchronize();
  EXPECT_TRUE(event.done());
}

TEST_P(Streams, WorkOutlivesItsStream) {
  const Region region = Region::create(device(), 8 * kMiB);
  Event filled(device());
  {
    Stream stream(device());
    keep_busy(stream, region);
    stream.fill(region.data(), std::byte{'z'}, 2);
    stream.record(filled);
  }
  filled.synchronize();
  EXPECT_TRUE(filled.done());
  EXPECT_EQ(read_back(device(), region.data(), 3), "zz-");
}

TEST_P(Streams, AreAsynchronousAndTheirWaitsHaveDeadlines) {
  const Region region = Region::create(device(), 64 * kMiB);
  Stream stream(device());
  // However fast the device, the caller gets ahead of it sooner or later.
  EXPECT_TRUE(eventually([&] {
    keep_busy(stream, region);
    try {
      stream.synchronize(Deadline::after({}));
      return false;
    } catch (const Error& error) {
      return error.code() == Errc::timed_out;
    }
  }));
}

TEST_P(Streams, MayBeSharedByThreads) {
  const Region region = Region::create(device(), 4);
  Stream stream(device());
  {
    std::vector<std::jthread> threads;
    for (std::size_t i = 0; i < 4; ++i) {
      threads.emplace_back([&, i] {
        for (int round = 0; round < 100; ++round)
          stream.fill(region.data() + i, static_cast<std::byte>('0' + i), 1);
        stream.synchronize();
      });
    }
  }
  EXPECT_EQ(read_back(device(), region.data(), 4), "0123");
}

}  // namespace vramp::test
