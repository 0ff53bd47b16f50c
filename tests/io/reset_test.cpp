// What vramp keeps in a context, after the program has reset it.

#include "base/sizes.hpp"
#include "io/io_support.hpp"
#include "support/native_cuda.hpp"

namespace vramp::test {

using Reset = OnEachEngine;
INSTANTIATE_TEST_SUITE_P(, Reset, testing::Values("cuda"),
                         [](const auto& instance) { return instance.param; });

TEST_P(Reset, LeavesStreamsPoolsKernelsAndPinnedMemoryUsable) {
  const std::string contents = random_bytes(9 * kMiB);
  const File file = file_with(contents);
  Manager& manager = Manager::of(device());
  Stream stream(device());
  Event event(device());
  const Region region = Region::create(device(), contents.size());
  for (int round = 0; round < 3; ++round) {
    void* const block = manager.allocate(contents.size(), stream);
    EXPECT_EQ(file.read(block, contents.size(), 0), contents.size());
    EXPECT_EQ(file.read(block, 100, 0), 100U);
    EXPECT_TRUE(read_back(device(), block, contents.size()) == contents);
    auto read = file.read_async(stream, region.data(), contents.size(), 0);
    stream.record(event);
    event.synchronize();
    EXPECT_EQ(read.get(), contents.size());
    EXPECT_FALSE(manager.deallocate(block, stream));

    require_success(VRAMP_DRIVER(cuDevicePrimaryCtxReset)(device().ordinal()));
    EXPECT_TRUE(contents_of(region, contents.size()) == contents);
    manager.trim();
  }
}

}  // namespace vramp::test
