// The conformance suite for memory: every back end passes all of it.

#include "base/sizes.hpp"
#include "device/address_range.hpp"
#include "device/shared_region.hpp"
#include "support/support.hpp"

namespace vramp::test {

constexpr std::size_t kGrain = 2 * kMiB;

class Memory : public OnEachDevice {
 protected:
  static void write(void* address, const std::string& content) {
    Stream stream(device());
    stream.upload(address, bytes_of(content));
    stream.synchronize();
  }

  static Backing piece(std::size_t grains, Sharing sharing = Sharing::exclusive) {
    return Backing::create(device(), grains * kGrain, sharing);
  }
};
VRAMP_ON_EACH_DEVICE(Memory);

TEST_P(Memory, ADeviceIsOneObjectUnderEachOfItsNames) {
  EXPECT_EQ(&Device::open(device().name()), &device());
  EXPECT_EQ(&Device::open(device().uuid()), &device());
  EXPECT_GT(device().memory().free, 0U);
  EXPECT_LE(device().memory().free, device().memory().total);
}

TEST_P(Memory, ARegionIsRoundedUpAlignedAndWritable) {
  EXPECT_EQ(Region::create(device(), 0).size(), kGrain);
  const Region region = Region::create(device(), kGrain + 1);
  EXPECT_EQ(region.size(), 2 * kGrain);
  EXPECT_EQ(reinterpret_cast<std::uintptr_t>(region.data()) % kGrain, 0U);
  const auto content = random_bytes(region.size());
  write(region.data(), content);
  EXPECT_TRUE(read_back(device(), region.data(), region.size()) == content);
}

TEST_P(Memory, TooMuchIsRefusedWithBothNumbers) {
  for (const std::size_t bytes : {device().memory().total + kGrain, SIZE_MAX}) {
    try {
      std::ignore = Region::create(device(), bytes);
      ADD_FAILURE();
    } catch (const OutOfMemory& error) {
      EXPECT_EQ(error.needed(), bytes);
      EXPECT_GT(error.available(), 0U);
      EXPECT_EQ(error.subject(), device().name());
    }
  }
  message_of(Errc::out_of_memory, [] { piece((device().memory().total / kGrain) + 1); });
}

TEST_P(Memory, ACopyMayCrossPieces) {
  AddressRange range(device(), 3 * kGrain);
  range.map(kGrain, piece(2));
  range.map(0, piece(1));
  range.set_access(Access::read_write);
  write(&range.addresses()[kGrain - 3], "across");
  EXPECT_EQ(read_back(device(), &range.addresses()[kGrain - 3], 6), "across");
}

TEST_P(Memory, BytesGoWithTheirBackingAndNotTheirAddress) {
  AddressRange range(device(), 3 * kGrain);
  const Backing first = piece(1);
  range.map(0, first);
  range.set_access(Access::read_write);
  write(range.addresses().data(), "first");
  range.unmap(0);
  range.map(0, piece(1));
  range.map(2 * kGrain, first);
  range.set_access(Access::read_write);
  write(range.addresses().data(), "other");
  EXPECT_EQ(read_back(device(), &range.addresses()[2 * kGrain], 5), "first");
}

TEST_P(Memory, WhatAGpuForbidsIsRefused) {
  AddressRange range(device(), 4 * kGrain);
  range.map(kGrain, piece(2));
  const auto refused = [](const std::function<void()>& action) {
    return message_of(Errc::invalid_argument, action);
  };
  EXPECT_THAT(refused([] { Backing::create(device(), 4096, Sharing::exclusive); }),
              HasSubstr("2.0 MiB"));
  EXPECT_THAT(refused([] { AddressRange(device(), 0); }), HasSubstr("multiples"));
  EXPECT_THAT(refused([&] { range.map(4096, piece(1)); }), HasSubstr("aligned"));
  EXPECT_THAT(refused([&] { range.map(3 * kGrain, piece(2)); }), HasSubstr("end"));
  EXPECT_THAT(refused([&] { range.map(0, piece(2)); }), HasSubstr("mapped there"));
  EXPECT_THAT(refused([&] { range.map(2 * kGrain, piece(1)); }), HasSubstr("mapped there"));
  EXPECT_THAT(refused([&] { range.unmap(2 * kGrain); }), HasSubstr("no memory starts"));
  EXPECT_THAT(refused([] { std::ignore = piece(1).export_descriptor(); }), HasSubstr("shareable"));
  const Descriptor exported = piece(1, Sharing::shareable).export_descriptor();
  refused(
      [&] { std::ignore = Backing::import(device(), exported.get(), kGrain).export_descriptor(); });
}

TEST_P(Memory, AnImportSeesTheSameBytesAndOutlivesItsCreator) {
  std::optional shared = create_shared_region(device(), 3 * kGrain);
  const Region view =
      import_region(device(), shared->descriptors, shared->piece_sizes, Access::read);
  write(shared->region.data() + kGrain, "shared");
  shared.reset();
  EXPECT_EQ(read_back(device(), view.data() + kGrain, 6), "shared");
}

TEST_P(Memory, DescriptorsAloneKeepTheBytes) {
  std::vector<Descriptor> descriptors;
  {
    SharedRegion shared = create_shared_region(device(), kGrain);
    write(shared.region.data(), "kept");
    descriptors = std::move(shared.descriptors);
  }
  const Region view = import_region(device(), descriptors, std::array{kGrain}, Access::read);
  EXPECT_EQ(read_back(device(), view.data(), 4), "kept");
}

TEST_P(Memory, DestroyingARegionWaitsForQueuedWork) {
  Stream stream(device());
  {
    const Region region = Region::create(device(), 16 * kGrain);
    for (int i = 0; i < 8; ++i) stream.fill(region.data(), std::byte{1}, region.size());
  }
  EXPECT_TRUE(stream.done());
}

TEST_P(Memory, AForkedChildGetsErrorsAndReleasesNothing) {
  std::optional region = Region::create(device(), kGrain);
  std::optional<Stream> stream(device());
  write(region->data(), "parent");
  EXPECT_TRUE(passes_in_child([&] {
    message_of(Errc::forked, [&] { stream->synchronize(); });
    message_of(Errc::forked, [&] { stream->fill(region->data(), std::byte{}, 6); });
    message_of(Errc::forked, [&] { Region::create(region->device(), kGrain); });
    if (GetParam() == "cuda") {
      EXPECT_THAT(message_of(Errc::forked, [] { Device::open("auto"); }), HasSubstr("spawn"));
    } else {
      EXPECT_EQ(Region::create(device(), 1).size(), kGrain);
    }
    stream.reset();
    region.reset();
  }));
  EXPECT_EQ(read_back(device(), region->data(), 6), "parent");
}

TEST(Devices, AWrongNameIsAnErrorAndAMissingGpuIsNeverTheHost) {
  for (const char* name : {"", "gpu", "cuda:", "cuda:-1", "cuda:0x", "HOST"}) {
    message_of(Errc::invalid_argument, [&] { Device::open(name); });
  }
  EXPECT_THAT(message_of(Errc::no_device, [] { Device::open("cuda:99"); }), HasSubstr("cuda:99"));
  message_of(Errc::no_device, [] { Device::open("GPU-0"); });
}

}  // namespace vramp::test
