#pragma once

#include <dlfcn.h>

#include "base/settings.hpp"
#include "device/discovery.hpp"
#include "doubles/fake_driver.hpp"
#include "support/support.hpp"

namespace vramp::test {

/// A function of whichever libcuda.so.1 is loaded; null if it has none of that name.
template <class Function>
Function* driver_function(const char* name) {
  void* driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  return driver != nullptr ? reinterpret_cast<Function*>(dlsym(driver, name)) : nullptr;
}

/// Skipped unless the driver is the fake.
class OnFakeDriver : public testing::Test {
 protected:
  void SetUp() override {
    survey_gpus();
    if (driver_function<void(int)>("fake_cuda_fail_call") != nullptr) return;
    if (environment("VRAMP_REQUIRE_GPU")) FAIL() << "the fake driver is not loaded";
    GTEST_SKIP() << "needs the fake driver";
  }

  static Device& device() { return Device::open("cuda"); }

  /// Runs `action` with its first driver call failing, then its second, and so on, until it gets
  /// through. Each failure must come out as an Error, and leave nothing behind.
  static void fail_each_call(const std::function<void()>& action) {
    const auto fail_call = driver_function<decltype(fake_cuda_fail_call)>("fake_cuda_fail_call");
    const auto injected =
        driver_function<decltype(fake_cuda_failure_was_injected)>("fake_cuda_failure_was_injected");
    const auto live_objects =
        driver_function<decltype(fake_cuda_live_objects)>("fake_cuda_live_objects");
    const std::size_t objects = live_objects();
    const std::size_t descriptors = open_descriptors();
    for (int nth = 1;; ++nth) {
      fail_call(nth);
      bool threw = false;
      try {
        action();
      } catch (const Error&) {
        threw = true;
      }
      const bool reached = injected();
      fail_call(0);
      ASSERT_EQ(threw, reached) << "call " << nth;
      ASSERT_EQ(live_objects(), objects) << "call " << nth;
      ASSERT_EQ(open_descriptors(), descriptors) << "call " << nth;
      if (reached) continue;
      ASSERT_GT(nth, 3) << "the action hardly uses the driver";
      return;
    }
  }
};

}  // namespace vramp::test
