#pragma once

#include <fstream>

#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "device/discovery.hpp"
#include "support/support.hpp"

namespace vramp::test {

/// The conformance suite's: vramp's engine on the host and on a GPU, and NVIDIA's on a GPU.
class OnEachEngine : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    if (GetParam() == "host") return;
    if (survey_gpus().gpus.empty()) {
      ASSERT_FALSE(environment("VRAMP_REQUIRE_GPU")) << "there is no GPU";
      GTEST_SKIP() << "needs a GPU";
    }
    if (GetParam() == "gds" && !environment("VRAMP_GDS_LIBRARY"))
      GTEST_SKIP() << "needs VRAMP_GDS_LIBRARY";
  }

  static Device& device() { return Device::open(GetParam() == "host" ? "host" : "cuda"); }
  static Engine engine() { return GetParam() == "gds" ? Engine::gds : Engine::vramp; }

  [[nodiscard]] File file_with(std::string_view contents, bool direct = false) const {
    return File::open(folder_.write("file", contents), {OpenMode::update, direct, engine()});
  }

  [[nodiscard]] std::string on_disk() const {
    std::string all(fs::file_size(folder_.path() / "file"), '\0');
    std::ifstream(folder_.path() / "file").read(all.data(), std::ssize(all));
    return all;
  }

  static Region region_with(std::string_view contents) {
    Region region = Region::create(device(), contents.size());
    Stream stream(device());
    stream.upload(region.data(), bytes_of(contents));
    stream.synchronize();
    return region;
  }

  static std::string contents_of(const Region& region, std::size_t bytes) {
    return read_back(device(), region.data(), bytes);
  }

  TempFolder folder_;
};

#define VRAMP_ON_EACH_ENGINE(Suite)                                         \
  INSTANTIATE_TEST_SUITE_P(, Suite, testing::Values("host", "cuda", "gds"), \
                           [](const auto& instance) { return instance.param; })

}  // namespace vramp::test
