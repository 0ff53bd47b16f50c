#include "vramp/native.hpp"

#include "device/fingerprint.hpp"
#include "support/support.hpp"

namespace vramp::test {

TEST(Ptx, VersionsAreReadAndDated) {
  EXPECT_EQ(ptx_version("// .version 1.0\n/* .version 2.0 */\t.version 8.7\n.target sm_90"), "8.7");
  for (const char* wrong : {"", "/* .version 8.0", ".version", ".version 8.", ".target sm_90"})
    message_of(Errc::invalid_argument, [&] { ptx_version(wrong); });
  EXPECT_EQ(min_cuda_version("6.3"), 10000);
  EXPECT_EQ(min_cuda_version("8.6"), 12070);
  EXPECT_EQ(min_cuda_version("9.0"), 13000);
  for (const char* unknown : {"", "0.0", "5.1", "8.9", "10.0", "x.y"})
    message_of(Errc::invalid_argument, [&] { min_cuda_version(unknown); });
  EXPECT_EQ(min_cuda_version(ptx_version(kernel_ptx())), 12000);  // Driver 525.
}

TEST(NativeHandles, AreThoseOfTheWrappers) {
  Device& host = Device::open("host");
  const Region region = Region::create(host, 1);
  const Stream stream(host);
  EXPECT_EQ(native_handle(region), region.data());
  EXPECT_EQ(native_handle(stream), stream.native_handle());
  EXPECT_EQ(native_handle(host), host.ordinal());
}

}  // namespace vramp::test
