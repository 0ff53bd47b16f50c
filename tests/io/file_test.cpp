#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <thread>

#include "io/io_support.hpp"

namespace vramp::test {

using Files = OnEachEngine;
VRAMP_ON_EACH_ENGINE(Files);

constexpr std::array<std::size_t, 5> kTransferSizes{1, 4096, 70001, (256 * kKiB) + 1,
                                                    (3 * kMiB) + 7};

TEST_P(Files, ReadAtAnyOffsetSizeAndAlignment) {
  const std::string contents = random_bytes(4 * kMiB);
  const File file = file_with(contents, true);
  EXPECT_EQ(file.engine(), engine());
  for (const std::size_t bytes : kTransferSizes) {
    for (const std::size_t skew : {0UL, 4093UL}) {
      const Region region = region_with(std::string(bytes + 5000, '.'));
      EXPECT_EQ(file.read(region.data() + (skew / 3), bytes, skew), bytes);
      EXPECT_TRUE(contents_of(region, bytes + 5000) == std::string(skew / 3, '.') +
                                                           contents.substr(skew, bytes) +
                                                           std::string(5000 - (skew / 3), '.'))
          << bytes << " at " << skew;
    }
  }
}

TEST_P(Files, ReadShortAtTheEndAndSeeTheFileGrow) {
  const std::string contents = random_bytes(kMiB + 5);
  const File file = file_with(contents);
  const Region region = region_with(std::string(3 * kMiB, '.'));
  EXPECT_EQ(file.read(region.data(), 100, contents.size() - 3), 3U);
  EXPECT_EQ(file.read(region.data(), kMiB, 9 * kMiB), 0U);
  EXPECT_EQ(file.read(nullptr, 0), 0U);
  EXPECT_EQ(file.read_async(region.data(), 3 * kMiB).get(), contents.size());
  EXPECT_TRUE(contents_of(region, contents.size() + 1) == contents + '.');
  EXPECT_EQ(file.write_async(region.data(), contents.size(), contents.size()).get(),
            contents.size());
  EXPECT_EQ(file.read(region.data(), 3 * kMiB), file.size());
  EXPECT_TRUE(contents_of(region, 2 * contents.size()) == contents + contents);
}

TEST_P(Files, WriteWithoutTouchingTheNeighboursOrTheLength) {
  const std::string fresh = random_bytes(4 * kMiB, 2);
  const Region region = region_with(fresh);
  for (const bool direct : {false, true}) {
    std::string expected = random_bytes(kMiB + 11);
    const File file = file_with(expected, direct);
    for (const std::size_t bytes : kTransferSizes) {
      for (const std::size_t offset : {8192UL, 4095UL, expected.size() + 3}) {
        EXPECT_EQ(file.write(region.data() + (offset % 7), bytes, offset), bytes);
        expected.resize(std::max(expected.size(), offset + bytes));
        expected.replace(offset, bytes, fresh, offset % 7, bytes);
        ASSERT_TRUE(on_disk() == expected) << bytes << " at " << offset;
      }
    }
    file.sync();
  }
}

TEST_P(Files, TakeTwoThreadsInOneBlock) {
  constexpr std::size_t kStripe = 9001;  // Each has a whole block, and shares two.
  const std::string contents = random_bytes(100 * kStripe);
  const Region region = region_with(contents);
  const File file = file_with("", true);
  const auto write_every_other = [&](std::size_t first) {
    for (std::size_t at = first; at < contents.size(); at += 2 * kStripe)
      file.write(region.data() + at, kStripe, at);
  };
  std::thread other(write_every_other, kStripe);
  write_every_other(0);
  other.join();
  EXPECT_TRUE(on_disk() == contents);
}

TEST_P(Files, RefuseEachWrongRequestWithItsOpError) {
  const Region region = Region::create(device(), 1);
  const auto path = folder_.write("file", "contents");
  const auto from = [&](int flags) {
    return File::from_descriptor(Descriptor::open(path, flags).get(), engine());
  };
  message_of(OpError::invalid_file_open_flag, [&] { from(O_RDONLY).write(region.data(), 1); });
  message_of(OpError::invalid_file_open_flag, [&] { from(O_WRONLY).read_async(region.data(), 1); });
  message_of(OpError::invalid_file_open_flag, [&] { from(O_WRONLY | O_APPEND); });
  message_of(OpError::invalid_value, [&] { File::from_descriptor(9999, engine()); });
  message_of(OpError::invalid_value, [&] { from(O_RDONLY).read(nullptr, 1); });
  message_of(OpError::invalid_value, [&] { from(O_RDONLY).read(region.data(), 1, UINT64_MAX); });
  ASSERT_EQ(mkfifo((folder_.path() / "pipe").c_str(), 0600), 0);
  message_of(OpError::invalid_file_type, [&] { File::open(folder_.path() / "pipe"); });
  message_of(OpError::invalid_file_type, [&] { File::open(folder_.path()); });
  if (device().kind() == DeviceKind::cuda) {
    message_of(OpError::cuda_pointer_range_error,
               [&] { from(O_RDONLY).read(region.data() + region.size() - 1, 2); });
  }

  register_buffer(region.data(), 4096, engine());
  message_of(OpError::memory_already_registered, [&] { register_buffer(region.data(), 1); });
  message_of(OpError::invalid_mapping_range, [&] { from(O_RDONLY).read(region.data(), 4097); });
  EXPECT_EQ(from(O_RDONLY).read(region.data(), 4096), 8U);
  deregister_buffer(region.data());
  message_of(OpError::memory_not_registered, [&] { deregister_buffer(region.data()); });
  EXPECT_EQ(on_disk(), "contents");
}

TEST_P(Files, AreOrderedByAStream) {
  const std::string contents = random_bytes((2 * kMiB) + 13);
  const File file = file_with(contents, true);
  const Region region = Region::create(device(), 6 * kMiB);
  std::byte* const copy = region.data() + (3 * kMiB) + 9;
  Stream stream(device());
  stream.fill(region.data(), std::byte{'.'}, region.size());
  auto read = file.read_async(stream, region.data() + 3, (3 * kMiB) - 3, 1);
  stream.copy(copy, region.data() + 2, contents.size() + 1);
  auto written = file.write_async(stream, copy, contents.size() + 1, 5);
  std::string head(7, '\0');
  auto to_host = file.read_async(stream, head.data(), head.size());
  stream.fill(copy, std::byte{0}, contents.size());
  stream.synchronize();
  EXPECT_EQ(read.get(), contents.size() - 1);
  EXPECT_EQ(written.get(), contents.size() + 1);
  EXPECT_EQ(to_host.get(), head.size());
  const std::string expected = contents.substr(0, 5) + '.' + contents.substr(1) + '.';
  EXPECT_TRUE(on_disk() == expected);
  EXPECT_EQ(head, expected.substr(0, 7));
}

TEST_P(Files, LetThirtyTwoStreamsWaitBesideAllocations) {
  constexpr std::size_t kEach = 40000;
  const std::string contents = random_bytes(96 * kEach);
  const File file = file_with(contents);
  const Region region = Region::create(device(), contents.size());
  std::vector<Stream> streams;
  while (streams.size() < 32) streams.emplace_back(device());
  std::atomic<bool> over{false};
  std::thread freeing([&] {
    while (!over) Region::create(device(), 1);  // Each waits for the whole device.
  });
  std::vector<std::future<std::size_t>> reads;
  for (std::size_t at = 0; at < contents.size(); at += kEach)
    reads.push_back(file.read_async(streams[at / kEach % 32], region.data() + at, kEach, at));
  for (const Stream& stream : streams) stream.synchronize();
  over = true;
  freeing.join();
  for (auto& read : reads) EXPECT_EQ(read.get(), kEach);
  EXPECT_TRUE(contents_of(region, contents.size()) == contents);
}

TEST_P(Files, TakeANativeStreamOfAnotherGpuWithHostMemory) {
  if (GetParam() != "cuda" || survey_gpus().gpus.size() < 2) GTEST_SKIP() << "needs two GPUs";
  const Stream stream(Device::open("cuda:1"));
  std::string found(5, '\0');
  auto read =
      file_with("bytes").read_async(StreamView::native(stream.native_handle()), found.data(), 5, 0);
  stream.synchronize();
  EXPECT_EQ(read.get(), 5U);
  EXPECT_EQ(found, "bytes");
}

TEST(OpErrors, HaveNamesAndMessages) {
  const std::error_code code = OpError::batch_full;
  EXPECT_EQ(code.value(), 5037);
  EXPECT_STREQ(code.category().name(), "cufile");
  EXPECT_THAT(code.message(), HasSubstr("no room"));
  EXPECT_EQ(to_string(OpError::io_max_error), "io_max_error");
  for (const int unused : {-1, 1, 5000, 5021, 5032, 5051})
    EXPECT_EQ(to_string(static_cast<OpError>(unused)), "unknown");
}

}  // namespace vramp::test
