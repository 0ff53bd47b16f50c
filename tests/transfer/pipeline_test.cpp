#include "transfer/pipeline.hpp"

#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <future>

#include "support/fault_injection.hpp"
#include "transfer/disk_lane.hpp"
#include "transfer/pinned_reads.hpp"

namespace vramp::test {
namespace {

constexpr std::size_t kSmallSlot = 64 * kKiB;

PipelineOptions small_pipeline(ReadPolicy policy = ReadPolicy::automatic) {
  return {.workers = 3, .chunk_bytes = kSmallSlot, .disk_depth = 4, .read_policy = policy};
}

/// A file of random bytes, and a region to read it into.
struct Source {
  Source(Device& device, std::size_t bytes, unsigned seed = 1)
      : content(random_bytes(bytes, seed)),
        file(folder.write("data", content)),
        region(Region::create(device, bytes)) {}

  /// All but the first 3 bytes, so that nothing is aligned.
  ReadReport read_with(Pipeline& pipeline, const TransferControl& control = {}) const {
    return pipeline.read(std::array{FileRange{&file, 3, content.size() - 3, region.data(), 0}},
                         control);
  }

  [[nodiscard]] bool arrived() const {
    return read_back(region.device(), region.data(), content.size() - 3) == content.substr(3);
  }

  /// False where the file system keeps it cached regardless. A probe by reading takes a page for
  /// cached if the disk answers within the call, so it tries several times.
  [[nodiscard]] bool evict_from(std::size_t offset) const {
    const Descriptor fd = Descriptor::open(file.path(), O_RDONLY);
    fdatasync(fd.get());
    for (int tries = 0; tries < 50 && file.direct_descriptor() >= 0; ++tries) {
      posix_fadvise(fd.get(), static_cast<off_t>(offset), 0, POSIX_FADV_DONTNEED);
      if (!file.is_cached(offset, content.size() - offset)) return true;
    }
    return false;
  }

  TempFolder folder;
  std::string content;
  SourceFile file;
  Region region;
};

void copy_string(Pipeline& pipeline, Direction direction, std::string& bytes,
                 const Region& region) {
  PlainBytes host(std::as_writable_bytes(std::span(bytes)));
  pipeline.copy(direction, host, std::array{CopyRange{{region.data(), bytes.size()}}});
}

/// Makes a system call fail in this process, as a container's filter does: always, or if its third
/// argument has one of `flags`.
void forbid(unsigned call, unsigned error_number, unsigned flags = 0) {
  std::array<sock_filter, 6> rules{{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[2])),
      BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, flags, 0, static_cast<std::uint8_t>(flags != 0 ? 1 : 0)),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error_number),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  }};
  const sock_fprog program{rules.size(), rules.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

/// Filters belong to a thread and those it starts, so a thread of its own confines them.
void in_own_thread(const std::function<void()>& body) {
  std::async(std::launch::async, body).get();
}

}  // namespace

using Pipelines = OnEachDevice;
VRAMP_ON_EACH_DEVICE(Pipelines);

TEST_P(Pipelines, ReadUnalignedRangesByEitherRoute) {
  for (const std::size_t bytes : {std::size_t{4}, kDiskBlock, kSmallSlot + 1, kMiB + 77}) {
    const Source buffered(device(), bytes);
    Pipeline through_cache(device(), small_pipeline(ReadPolicy::buffered));
    EXPECT_EQ(buffered.read_with(through_cache).bytes_buffered, bytes - 3);
    EXPECT_TRUE(buffered.arrived());

    const Source direct(device(), bytes, 2);
    Pipeline around_cache(device(), small_pipeline(ReadPolicy::direct));
    EXPECT_EQ(direct.read_with(around_cache).bytes_direct,
              direct.file.direct_descriptor() >= 0 ? bytes - 3 : 0);
    EXPECT_TRUE(direct.arrived());
  }
}

TEST_P(Pipelines, ChooseTheRouteForEachRange) {
  const Source source(device(), 8 * kMiB);
  if (!source.evict_from(4 * kMiB)) GTEST_SKIP() << "/var/tmp is not on a disk";
  Pipeline pipeline(device(), small_pipeline());
  const ReadReport report = source.read_with(pipeline);
  EXPECT_EQ(report.bytes_buffered, (4 * kMiB) - 3);
  EXPECT_EQ(report.bytes_direct, 4 * kMiB);
  EXPECT_TRUE(source.arrived());
}

TEST_P(Pipelines, TellColdFromCachedWithoutMincore) {
  in_own_thread([] {
    forbid(SYS_mincore, EPERM);
    const Source source(device(), 8 * kMiB);
    EXPECT_TRUE(source.file.is_cached(0, 8 * kMiB));
    if (!Source(device(), kMiB).evict_from(0)) GTEST_SKIP() << "this file system cannot say";
    EXPECT_TRUE(source.evict_from(4 * kMiB));
    EXPECT_TRUE(source.file.is_cached(0, 4 * kMiB));
  });
}

TEST_P(Pipelines, FallBackToThreadsWhereIoUringIsForbidden) {
  for (const unsigned call : {unsigned{SYS_io_uring_setup}, unsigned{SYS_io_uring_enter}}) {
    const Source source(device(), kMiB);
    in_own_thread([&] {
      forbid(call, EPERM);
      EXPECT_NE(io_uring_refusal(), 0);
      Pipeline pipeline(device(), small_pipeline(ReadPolicy::direct));
      EXPECT_EQ(source.read_with(pipeline).bytes_direct,
                source.file.direct_descriptor() >= 0 ? kMiB - 3 : 0);
    });
    EXPECT_TRUE(source.arrived());
  }
}

TEST_P(Pipelines, FallBackToBufferedReadsWhereDirectIsRefused) {
  const Source source(device(), kMiB);
  in_own_thread([&] {
    forbid(SYS_openat, EINVAL, O_DIRECT);
    Pipeline pipeline(device(), small_pipeline(ReadPolicy::direct));
    EXPECT_EQ(source.read_with(pipeline).bytes_direct, 0U);
  });
  EXPECT_TRUE(source.arrived());
}

TEST_P(Pipelines, FallBackWhereDirectIsAcceptedAndItsReadsFail) {
  const Source source(device(), kMiB);
  const Descriptor unreadable = Descriptor::open("/dev/null", O_WRONLY);
  if (source.file.direct_descriptor() < 0) GTEST_SKIP() << "/var/tmp refuses O_DIRECT";
  dup3(unreadable.get(), source.file.direct_descriptor(), O_CLOEXEC);
  Pipeline pipeline(device(), small_pipeline(ReadPolicy::direct));
  EXPECT_EQ(source.read_with(pipeline).bytes_direct, 0U);
  EXPECT_TRUE(source.arrived());
}

TEST_P(Pipelines, ReportAFileThatShrinksAndStayUsable) {
  for (const ReadPolicy policy :
       {ReadPolicy::automatic, ReadPolicy::buffered, ReadPolicy::direct}) {
    Pipeline pipeline(device(), small_pipeline(policy));
    const Source shrinking(device(), kMiB);
    fs::resize_file(shrinking.file.path(), 300'001);
    EXPECT_THAT(
        message_of(Errc::file_changed, [&] { shrinking.read_with(pipeline); }),
        AllOf(HasSubstr(shrinking.file.path()), HasSubstr("shrank from 1048576 to 300001")));
    const Source sound(device(), kMiB);
    sound.read_with(pipeline);
    EXPECT_TRUE(sound.arrived());
  }
}

TEST_P(Pipelines, CopyBothWaysFromManyThreadsAtOnce) {
  Pipeline pipeline(device(), small_pipeline());
  const auto round_trip = [&](unsigned seed) {
    const Source source(device(), kMiB + seed, seed);
    source.read_with(pipeline);
    EXPECT_TRUE(source.arrived());
    auto sent = random_bytes(source.content.size(), seed + 100);
    std::string received(sent.size(), '\0');
    copy_string(pipeline, Direction::upload, sent, source.region);
    copy_string(pipeline, Direction::download, received, source.region);
    EXPECT_TRUE(received == sent);
  };
  std::vector<std::future<void>> running;
  for (unsigned seed = 1; seed <= 6; ++seed)
    running.push_back(std::async(std::launch::async, round_trip, seed));
  for (auto& thread : running) thread.get();
}

TEST_P(Pipelines, GatherScatteredRangesAndLeaveWhatIsBetween) {
  Pipeline pipeline(device(), {.workers = 3});
  constexpr std::size_t kBytes = 24 * kMiB;
  const Region region = Region::create(device(), kBytes);
  std::string expected(kBytes, '.');
  copy_string(pipeline, Direction::upload, expected, region);

  std::string sent = random_bytes(kBytes);
  std::vector<CopyRange> ranges;
  std::size_t offset = 0;
  for (std::size_t at = 1, size = 1; at + size <= kBytes; size += (size / 2) + 1) {
    ranges.push_back({{region.data() + at, size}, offset});
    expected.replace(at, size, sent, offset, size);
    offset += size;
    at += size + (ranges.size() % 3);  // Some adjoin.
  }
  PlainBytes source(std::as_writable_bytes(std::span(sent)));
  pipeline.copy(Direction::upload, source, ranges);
  EXPECT_TRUE(read_back(device(), region.data(), kBytes) == expected);

  std::string received(offset, '\0');
  PlainBytes target(std::as_writable_bytes(std::span(received)));
  pipeline.copy(Direction::download, target, ranges);
  EXPECT_TRUE(received == sent.substr(0, offset));
}

TEST_P(Pipelines, StopMidwayAndThenTouchNothing) {
  for (const ReadPolicy policy : {ReadPolicy::buffered, ReadPolicy::direct}) {
    Pipeline pipeline(device(), small_pipeline(policy));
    constexpr std::size_t kBytes = 32 * kMiB;
    const Source source(device(), kBytes);
    // Far more than could be over by the first check. Chunks in flight together are far apart.
    const std::vector<FileRange> endless(1000, {&source.file, 0, kBytes, source.region.data(), 0});
    std::uint64_t reported = 0;
    const TransferControl control{
        .deadline = Deadline().or_when([&] { return reported > 0; }),
        .progress = [&](std::uint64_t done, std::uint64_t /*total*/) { reported = done; }};
    message_of(Errc::interrupted, [&] { pipeline.read(endless, control); });
    EXPECT_LT(reported, endless.size() * kBytes);

    Stream stream(device());
    stream.fill(source.region.data(), std::byte{'.'}, kBytes);
    stream.synchronize();
    Source(device(), kMiB).read_with(pipeline);
    EXPECT_TRUE(read_back(device(), source.region.data(), kBytes) == std::string(kBytes, '.'));
  }
}

TEST_P(Pipelines, ReportProgressUpToTheTotal) {
  Pipeline pipeline(device(), small_pipeline());
  std::pair<std::uint64_t, std::uint64_t> last;
  Source(device(), kMiB)
      .read_with(pipeline, {.progress = [&](std::uint64_t done, std::uint64_t total) {
                   last = {done, total};
                 }});
  EXPECT_THAT(last, testing::Pair(kMiB - 3, kMiB - 3));
}

TEST_P(Pipelines, ReadByPinningWhatIsLargeAndCachedAndLeaveTheRest) {
  const Source source(device(), (300 * kSmallSlot) + 5);
  const std::array ranges{
      FileRange{&source.file, 3, 10, source.region.data(), 0},
      FileRange{&source.file, 14, source.content.size() - 14, source.region.data() + 11, 0},
      FileRange{&source.file, 13, 1, source.region.data() + 10, 0}};
  PipelineOptions options = small_pipeline();
  const std::vector<FileRange> left = read_by_pinning(device(), ranges, options, {});
  EXPECT_EQ(bytes_in(left) < bytes_in(ranges), device().kind() == DeviceKind::cuda);
  Pipeline(device(), options).read(left);
  EXPECT_TRUE(source.arrived());
  options.workers = 16;
  EXPECT_EQ(bytes_in(read_by_pinning(device(), ranges, options, {})), bytes_in(ranges));
}

using TransferFaults = OnFakeDriver;

TEST_F(TransferFaults, NoFailedCallHangsLeaksOrPassesForSuccess) {
  for (const ReadPolicy policy : {ReadPolicy::buffered, ReadPolicy::direct}) {
    const Source source(device(), 5 * kSmallSlot);
    std::ignore = source.file.direct_descriptor();
    fail_each_call([&] {
      const Region target = Region::create(device(), source.content.size());
      std::string received(source.content.size(), '\0');
      Pipeline pipeline(device(), small_pipeline(policy));
      pipeline.read(std::array{FileRange{&source.file, 0, received.size(), target.data(), 0}});
      copy_string(pipeline, Direction::download, received, target);
      EXPECT_TRUE(received == source.content);
    });
  }
}

}  // namespace vramp::test
