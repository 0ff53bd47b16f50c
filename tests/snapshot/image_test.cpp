#include "snapshot/image.hpp"

#include <set>

#include "base/sizes.hpp"
#include "device/address_range.hpp"
#include "support/fault_injection.hpp"

namespace vramp::test {
namespace {

constexpr std::size_t kImageChunk = 2 * kMiB;

void write_to(const Region& region, std::size_t offset, std::string_view bytes) {
  Stream stream(region.device());
  stream.upload(region.data() + offset, bytes_of(bytes));
  stream.synchronize();
}

std::vector<Mapping> mappings_at(const std::set<const std::byte*>& starts) {
  auto mappings = usable_mappings();
  std::erase_if(mappings,
                [&](const Mapping& one) { return !starts.contains(one.addresses.data()); });
  return mappings;
}

}  // namespace

using Fingerprints = OnEachDevice;
INSTANTIATE_TEST_SUITE_P(, Fingerprints, testing::Values("cuda"),
                         [](const auto& instance) { return instance.param; });

TEST_P(Fingerprints, TellApartEveryChangeAndMove) {
  const Region region = Region::create(device(), kImageChunk);
  const auto print = [&] {
    return fingerprint_chunks(device(), std::array{std::span(region.data(), kImageChunk)}, 5).at(0);
  };
  write_to(region, 0, std::string(kImageChunk, '\0'));
  const Fingerprint of_zeros = print();
  EXPECT_EQ(of_zeros.any_bit, 0U);
  std::set<std::uint64_t> seen{of_zeros.low};
  for (const std::size_t at : {0UL, 5UL, 10UL, 15UL, 16UL, 511UL, 8192UL, kMiB, kImageChunk - 1}) {
    write_to(region, at, "\x80");
    EXPECT_NE(print().any_bit, 0U) << at;
    EXPECT_TRUE(seen.insert(print().low).second) << at;
    write_to(region, at, std::string(1, '\0'));
  }
  EXPECT_EQ(print(), of_zeros);
}

using ImageFaults = OnFakeDriver;

TEST_F(ImageFaults, AFailedWakeCanBeTriedAgain) {
  const Region first = Region::create(device(), 2 * kImageChunk);
  const std::string contents = std::string(kImageChunk, '\0') + random_bytes(kImageChunk);
  write_to(first, 0, contents);
  const Backing backing = Backing::create(device(), kImageChunk, Sharing::exclusive);
  AddressRange read_only(device(), kImageChunk);
  read_only.map(0, backing);
  read_only.set_access(Access::read_write);
  Stream stream(device());
  stream.upload(read_only.addresses().data(), bytes_of(contents).last(kImageChunk));
  stream.synchronize();
  read_only.set_access(Access::read);

  Image image(device());
  image.select(mappings_at({first.data(), read_only.addresses().data()}), std::nullopt, {});
  EXPECT_EQ(image.save({}, {}), 2 * kImageChunk);
  image.evacuate();
  fail_each_call([&] {
    image.wake();
    image.evacuate();
  });
  image.wake();
  EXPECT_TRUE(read_back(device(), first.data(), first.size()) == contents);
}

}  // namespace vramp::test
