// Random calls, against a list of what should be live.

#include <deque>
#include <future>
#include <map>
#include <random>

#include "device/pinned_buffer.hpp"
#include "support/fresh_device.hpp"

namespace vramp::test {
namespace {

/// Each block is filled with one value, and sampled just before it is freed. All of that is only
/// queued, so reuse that is not ordered shows as a wrong sample at the end.
class RandomProgram {
 public:
  RandomProgram(Device& device, unsigned seed, std::string tag)
      : device_(device),
        manager_(Manager::of(device)),
        random_(seed),
        tag_(std::move(tag)),
        samples_(device, kMiB) {
    while (streams_.size() < 3) streams_.emplace_back(device);
  }

  void step() {
    const std::size_t dice = pick(100);
    if (dice < 50) {
      allocate();
    } else if (dice < 94) {
      if (!live_.empty()) free(std::next(live_.begin(), static_cast<long>(pick(live_.size()))));
    } else if (dice < 96) {
      streams_[pick(3)] = Stream(device_);
    } else if (dice < 97) {
      std::ignore = streams_[pick(3)].native_handle();
    } else if (dice < 98) {
      manager_.trim();
    } else if (dice < 99 && used_tag_) {
      manager_.park(tag_);
      ASSERT_TRUE(eventually([&] { return try_to([&] { manager_.wake(tag_); }); }));
    }
  }

  void finish() {
    while (!live_.empty()) free(live_.begin());
    device_.backend().drain();
    EXPECT_TRUE(std::equal(expected_.begin(), expected_.end(), samples_.bytes().begin()));
    EXPECT_GT(expected_.size(), 100U);
  }

  std::size_t live_bytes = 0;
  std::size_t tagged_bytes = 0;
  std::size_t peak_bytes = 0;

 private:
  struct Live {
    std::size_t bytes;
    std::byte value;
    bool tagged;
    Event written;
  };

  std::size_t pick(std::size_t count) { return random_() % count; }

  static bool try_to(const std::function<void()>& action) {
    try {
      action();
      return true;
    } catch (const OutOfMemory&) {
      return false;
    }
  }

  void allocate() {
    const std::size_t bytes =
        pick(4) == 0 ? 2 * kMiB * (1 + pick(2)) : 1 + pick(std::size_t{1} << pick(22));
    Stream& stream = streams_[pick(3)];
    const bool tagged = pick(4) == 0;
    std::byte* address = nullptr;
    const auto call = [&] {
      address = static_cast<std::byte*>(manager_.allocate(
          bytes, pick(8) == 0 ? StreamView() : stream, {.tag = tagged ? tag_ : ""}));
    };
    if (!try_to(call)) return;

    const auto after = live_.lower_bound(address);
    EXPECT_TRUE(after == live_.end() || address + bytes <= after->first);
    EXPECT_TRUE(after == live_.begin() ||
                std::prev(after)->first + std::prev(after)->second.bytes <= address);
    Live& block = live_
                      .emplace(address, Live{bytes, static_cast<std::byte>(random_()), tagged,
                                             Event(device_)})
                      .first->second;
    stream.fill(address, block.value, bytes);
    stream.record(block.written);
    used_tag_ = used_tag_ || tagged;
    live_bytes += round_up(bytes, 256);
    tagged_bytes += tagged ? round_up(bytes, 256) : 0;
    peak_bytes = std::max(peak_bytes, live_bytes);
  }

  void free(std::map<std::byte*, Live>::iterator entry) {
    const auto& [address, block] = *entry;
    Stream& stream = streams_[pick(3)];
    stream.wait(block.written);
    for (const std::size_t at : {std::size_t{0}, pick(block.bytes), block.bytes - 1}) {
      stream.download(samples_.bytes().subspan(expected_.size(), 1), address + at);
      expected_.push_back(block.value);
    }
    stream.fill(address, ~block.value, block.bytes);
    EXPECT_FALSE(manager_.deallocate(address, pick(16) == 0 ? StreamView() : stream));
    live_bytes -= round_up(block.bytes, 256);
    tagged_bytes -= block.tagged ? round_up(block.bytes, 256) : 0;
    live_.erase(entry);
  }

  Device& device_;
  Manager& manager_;
  std::mt19937 random_;
  std::string tag_;
  bool used_tag_ = false;
  std::vector<Stream> streams_;
  std::map<std::byte*, Live> live_;
  PinnedBuffer samples_;
  std::vector<std::byte> expected_;
};

}  // namespace

using RandomPrograms = OnFreshDevice;
VRAMP_ON_EACH_DEVICE(RandomPrograms);

TEST_P(RandomPrograms, KeepTheirContentsAndExactAccounts) {
  std::vector<ManagerOptions> settings{
      {}, {.hard_limit = 16 * kMiB}, {.base = OwnPool{6 * kMiB, 24 * kMiB}}};
  if (GetParam() == "cuda") settings.push_back({.hard_limit = 32 * kMiB, .base = DriverPool{}});
  for (unsigned seed = 0; seed < 2 * settings.size(); ++seed) {
    SCOPED_TRACE(seed);
    const ManagerOptions& options = settings[seed % settings.size()];
    const auto fresh = fresh_device(GetParam());
    install(*fresh, {options});
    Manager& manager = Manager::of(*fresh);
    RandomProgram program(*fresh, seed, "t");
    for (int step = 1; step <= 600; ++step) {
      program.step();
      if (step % 7 != 0) continue;  // Reading them changes what the next calls do.
      Statistics statistics = manager.statistics();
      ASSERT_EQ(statistics.live, program.live_bytes);
      ASSERT_EQ(statistics.peak, program.peak_bytes);
      ASSERT_EQ(statistics.tags["t"].live, program.tagged_bytes);
      ASSERT_LE(statistics.live + statistics.largest_free, statistics.reserved);
      if (options.base.index() == 0) {
        ASSERT_LE(statistics.reserved, options.hard_limit.value_or(SIZE_MAX));
      }
    }
    program.finish();
    manager.trim();
    EXPECT_EQ(manager.statistics().reserved, 0U);
  }
}

TEST_P(RandomPrograms, ShareATightManagerBetweenThreads) {
  install_with({.hard_limit = 64 * kMiB});
  const auto run = [&](unsigned seed) {
    RandomProgram program(device(), seed, std::to_string(seed));
    for (int step = 0; step < 400; ++step) program.step();
    program.finish();
  };
  std::vector<std::future<void>> running;
  for (unsigned seed = 100; seed < 104; ++seed)
    running.push_back(std::async(std::launch::async, run, seed));
  for (auto& thread : running) thread.get();
  manager().trim();
  EXPECT_THAT(manager().statistics(),
              testing::FieldsAre(0, testing::Le(64 * kMiB), 0, 0, testing::_));
}

}  // namespace vramp::test
