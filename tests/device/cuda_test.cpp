#include <cuda.h>

#include "base/sizes.hpp"
#include "device/pinned_buffer.hpp"
#include "device/shared_region.hpp"
#include "support/fault_injection.hpp"

namespace vramp::test {
namespace {

CUcontext current_context() {
  CUcontext context = nullptr;
  EXPECT_EQ(driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent")(&context), CUDA_SUCCESS);
  return context;
}

}  // namespace

using Cuda = OnEachDevice;
INSTANTIATE_TEST_SUITE_P(, Cuda, testing::Values("cuda"),
                         [](const auto& instance) { return instance.param; });

TEST_P(Cuda, LeavesTheCallersContextAsItWas) {
  const auto use_device = [] { read_back(device(), Region::create(device(), 1).data(), 1); };
  use_device();
  EXPECT_EQ(current_context(), nullptr);

  CUcontext own = nullptr;
  const int last = survey_gpus().gpus.back()->ordinal();
  ASSERT_EQ(
      driver_function<decltype(cuDevicePrimaryCtxRetain)>("cuDevicePrimaryCtxRetain")(&own, last),
      CUDA_SUCCESS);
  ASSERT_EQ(driver_function<decltype(cuCtxPushCurrent)>("cuCtxPushCurrent_v2")(own), CUDA_SUCCESS);
  EXPECT_EQ(Device::open("cuda").ordinal(), last);
  use_device();
  EXPECT_EQ(Region::create(Device::open("cuda:0"), 1).device().ordinal(), 0);
  EXPECT_EQ(current_context(), own);
  driver_function<decltype(cuCtxPopCurrent)>("cuCtxPopCurrent_v2")(&own);
}

TEST_P(Cuda, GivesItsMemoryBack) {
  const auto before = device().memory().free;
  {
    const SharedRegion shared = create_shared_region(device(), 256 * kMiB);
    EXPECT_LE(device().memory().free, before - (256 * kMiB));
  }
  EXPECT_GE(device().memory().free, before - (8 * kMiB));
}

TEST_P(Cuda, GivesNativeHandlesAndRefusesAnotherDevicesEvent) {
  Stream stream(device());
  EXPECT_NE(stream.native_handle(), nullptr);
  EXPECT_NE(Event(device()).native_handle(), nullptr);
  Event foreign(Device::open("host"));
  EXPECT_THAT(message_of(Errc::invalid_argument, [&] { stream.record(foreign); }),
              HasSubstr("host"));
}

using DeviceFaults = OnFakeDriver;

TEST_F(DeviceFaults, NoFailedCallLeaksMemory) {
  const ScopedVariable room("FAKE_CUDA_MEMORY_MIB", "8192");
  fail_each_call([] {
    const SharedRegion shared = create_shared_region(device(), (2 * kGiB) + 1);
    EXPECT_EQ(shared.piece_sizes.size(), 3U);
    import_region(device(), shared.descriptors, shared.piece_sizes, Access::read);
  });
}

TEST_F(DeviceFaults, NoFailedCallLeaksStreamsOrPinnedMemory) {
  fail_each_call([] {
    const PinnedBuffer pinned(device(), 64);
    const Region region = Region::create(device(), 64);
    Stream stream(device());
    Event event(device());
    stream.upload(region.data(), pinned.bytes());
    stream.record(event);
    stream.wait(event);
    event.synchronize(Deadline::after(std::chrono::minutes(1)));
  });
}

}  // namespace vramp::test
