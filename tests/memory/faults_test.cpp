#include "support/fresh_device.hpp"
#include "support/native_cuda.hpp"

namespace vramp::test {
namespace {

/// Calls that are each repeated if they fail, since a failure must change nothing.
class PersistentProgram {
 public:
  PersistentProgram(std::unique_ptr<Device> device, const ManagerOptions& options)
      : device_(std::move(device)) {
    insist([&] { install(*device_, {options}); });
    insist([&] { own_ = std::make_unique<Stream>(*device_); });
    insist([&] { native_ = std::make_unique<Stream>(*device_); });
    std::ignore = native_->native_handle();
  }

  void reuse_and_remap() {
    std::vector<void*> blocks;
    while (blocks.size() < 4) blocks.push_back(allocate(2 * kMiB, *own_));
    free(blocks[0], *native_);
    free(allocate(2 * kMiB, *own_), *own_);
    free(blocks[2], *own_);
    void* large = allocate(4 * kMiB, *native_);
    for (void* block : {blocks[1], blocks[3]}) free(block, {});
    free(large, *own_);
  }

  void park_and_wake(const fs::path& folder) {
    void* block = allocate(300 * kKiB, *own_, "w");
    insist([&] { own_->fill(block, std::byte{'w'}, 300 * kKiB); });
    insist([&] { manager_.park("w", folder); });
    insist([&] { manager_.wake("w"); });
    std::string copy(300 * kKiB, '?');
    insist([&] { own_->download(std::as_writable_bytes(std::span(copy)), block); });
    insist([&] { own_->synchronize(); });
    EXPECT_TRUE(copy == std::string(300 * kKiB, 'w'));
    insist([&] { manager_.discard("w"); });
    insist([&] { manager_.wake("w"); });
    free(block, *native_);
  }

  void free_in_a_graph() {
    const CapturedGraph graph(native_->native_handle(),
                              [&] { free(allocate(kMiB, *native_), *native_); });
  }

  void expect_empty() {
    own_.reset();
    insist([&] { manager_.trim(); });
    insist([&] {
      EXPECT_THAT(manager_.statistics(), testing::FieldsAre(0, testing::_, 0, 0, testing::_));
    });
  }

 private:
  static void insist(const std::function<void()>& call) {
    try {
      call();
    } catch (const Error&) {
      call();
    }
  }

  void* allocate(std::size_t bytes, StreamView stream, const std::string& tag = "") {
    void* block = nullptr;
    insist([&] { block = manager_.allocate(bytes, stream, {.tag = tag}); });
    return block;
  }

  void free(void* block, StreamView stream) {
    if (manager_.deallocate(block, stream)) {
      EXPECT_FALSE(manager_.deallocate(block, stream));
    }
  }

  std::unique_ptr<Device> device_;
  Manager& manager_ = Manager::of(*device_);
  std::unique_ptr<Stream> own_;
  std::unique_ptr<Stream> native_;
};

}  // namespace

using ManagerFaults = OnFakeDriver;

TEST_F(ManagerFaults, NoFailedCallLeaksOrLosesAnything) {
  const CurrentContext context;
  const TempFolder folder;
  const auto fail_call = VRAMP_DRIVER(fake_cuda_fail_call);
  const std::size_t objects = VRAMP_DRIVER(fake_cuda_live_objects)();
  const std::size_t descriptors = open_descriptors();
  for (const ManagerOptions& options :
       {ManagerOptions{8 * kMiB, OwnPool{.initial = 2 * kMiB}},
        ManagerOptions{8 * kMiB, DriverPool{.initial = 2 * kMiB}}}) {
    int nth = 1;
    for (bool reached = true; reached; ++nth) {
      SCOPED_TRACE(nth);
      {
        auto fresh = fresh_device("cuda");
        fail_call(nth);
        PersistentProgram program(std::move(fresh), options);
        program.reuse_and_remap();
        program.park_and_wake(folder.path());
        program.free_in_a_graph();
        program.expect_empty();
      }
      reached = VRAMP_DRIVER(fake_cuda_failure_was_injected)();
      fail_call(0);
      ASSERT_EQ(VRAMP_DRIVER(fake_cuda_live_objects)(), objects);
      ASSERT_EQ(open_descriptors(), descriptors);
    }
    EXPECT_GT(nth, 50);
  }
}

TEST_F(ManagerFaults, ReuseOnTheSameStreamCallsNoDriver) {
  const auto fresh = fresh_device("cuda");
  Manager& manager = Manager::of(*fresh);
  const Stream stream(*fresh);
  std::ignore = stream.native_handle(HandleUse::never_captured);
  const auto cycle = [&] {
    for (const char* tag : {"", "w"}) {
      std::vector<void*> blocks;
      for (std::size_t bytes = 1; bytes < 8 * kMiB; bytes *= 3)
        blocks.push_back(manager.allocate(bytes, stream, {.tag = tag}));
      for (void* block : blocks) EXPECT_FALSE(manager.deallocate(block, stream));
    }
  };
  cycle();
  const std::size_t calls = VRAMP_DRIVER(fake_cuda_calls)();
  cycle();
  cycle();
  EXPECT_EQ(VRAMP_DRIVER(fake_cuda_calls)(), calls);
}

TEST_F(ManagerFaults, BusyStreamsStopTakingEachOthersMemory) {
  const auto fresh = fresh_device("cuda");
  Manager& manager = Manager::of(*fresh);
  const std::array streams{Stream(*fresh), Stream(*fresh), Stream(*fresh)};
  const auto cycle = [&] {
    for (int round = 0; round < 20; ++round) {
      for (const Stream& stream : streams)
        EXPECT_FALSE(manager.deallocate(manager.allocate(8 * kMiB, stream), stream));
    }
  };
  cycle();
  const std::size_t calls = VRAMP_DRIVER(fake_cuda_calls)();
  cycle();
  EXPECT_EQ(VRAMP_DRIVER(fake_cuda_calls)(), calls);
  EXPECT_EQ(manager.statistics().peak, 8 * kMiB);
}

TEST_F(ManagerFaults, InspectingStartsNoContext) {
  const auto fresh = fresh_device("cuda");
  const std::size_t calls = VRAMP_DRIVER(fake_cuda_calls)();
  EXPECT_EQ(installation_state(*fresh).status, InstallationStatus::uninstalled);
  EXPECT_EQ(VRAMP_DRIVER(fake_cuda_calls)(), calls);
  EXPECT_EQ(installation_state(Device::open("cuda:1")).device_ordinal, 1U);
}

}  // namespace vramp::test
