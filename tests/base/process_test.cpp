#include <fcntl.h>
#include <poll.h>
#include <sys/eventfd.h>

#include "base/descriptor.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "support/support.hpp"

namespace vramp::test {

TEST(Deadlines, EndAWaitAtTheirTimeOrOnRequest) {
  const Descriptor silent(eventfd(0, EFD_CLOEXEC));
  const auto wait = [&](const Deadline& deadline) {
    wait_for(silent.get(), POLLIN, deadline, "a reply");
  };
  EXPECT_THAT(
      message_of(Errc::timed_out, [&] { wait(Deadline::after(std::chrono::milliseconds(1))); }),
      HasSubstr("a reply"));
  int asked = 0;
  message_of(Errc::interrupted, [&] {
    wait(Deadline().or_when([&] { return ++asked == 2; }).or_when([] { return false; }));
  });
  EXPECT_EQ(asked, 2);
}

TEST(Deadlines, TooFarAwayToRepresentMeanNever) {
  EXPECT_FALSE(Deadline::after(Deadline::Clock::duration::max()).next_check());
}

TEST(Descriptors, AreClosedInAForkedChildAndNotClosedTwice) {
  auto inherited = Descriptor::open("/dev/null", O_RDONLY);
  const int number = inherited.get();
  EXPECT_TRUE(passes_in_child([&] {
    EXPECT_EQ(fcntl(number, F_GETFD), -1);
    ASSERT_EQ(dup2(STDERR_FILENO, number), number);
    inherited = {};
    EXPECT_NE(fcntl(number, F_GETFD), -1);
  }));
  EXPECT_NE(fcntl(number, F_GETFD), -1);
}

TEST(ProcessLocals, StartAfreshInAForkedChild) {
  struct Counter {
    int value = 0;
  };
  process_local<Counter>().value = 7;
  EXPECT_TRUE(passes_in_child([] { EXPECT_EQ(process_local<Counter>().value, 0); }));
  EXPECT_EQ(process_local<Counter>().value, 7);
}

TEST(Settings, RefuseWrongValuesByName) {
  for (const char* count : {"0", "four", "4x", "-1", "99999999999999999999"}) {
    const ScopedVariable threads("VRAMP_THREADS", count);
    EXPECT_THAT(message_of(Errc::invalid_argument, thread_count_setting),
                AllOf(HasSubstr("VRAMP_THREADS"), HasSubstr(count)));
  }
  const ScopedVariable policy("VRAMP_READ", "fast");
  EXPECT_THAT(message_of(Errc::invalid_argument, read_policy_setting), HasSubstr("buffered"));
}

TEST(Resources, FollowTheTightestCgroupV2Ancestor) {
  const TempFolder root;
  root.write("proc/meminfo", "MemTotal: 8388608 kB\nMemFree: 1 kB\nMemAvailable: 4194304 kB\n");
  root.write("proc/self/cgroup", "0::/pod/app\n");
  root.write("sys/fs/cgroup/pod/app/cpu.max", "max 100000\n");
  root.write("sys/fs/cgroup/pod/app/memory.max", "max\n");
  EXPECT_EQ(host_memory(root.path()).available, 4 * kGiB);

  root.write("sys/fs/cgroup/pod/cpu.max", "50000 100000\n");
  root.write("sys/fs/cgroup/pod/memory.max", "1000\n");
  root.write("sys/fs/cgroup/pod/memory.current", "900\n");
  root.write("sys/fs/cgroup/pod/memory.stat", "anon 600\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(usable_cpus(root.path()), 1U);
  EXPECT_EQ(host_memory(root.path()).available, 400U);
  EXPECT_EQ(host_memory(root.path()).total, 1000U);

  root.write("sys/fs/cgroup/pod/memory.high", "700\n");
  EXPECT_EQ(host_memory(root.path()).available, 100U);
}

TEST(Resources, FollowCgroupV1AsAContainerSeesIt) {
  const TempFolder root;
  root.write("proc/meminfo", "MemTotal: 8388608 kB\nMemAvailable: 4194304 kB\n");
  root.write("proc/self/cgroup", "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  root.write("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  root.write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n");
  root.write("sys/fs/cgroup/memory/memory.usage_in_bytes", "300\n");
  EXPECT_EQ(usable_cpus(root.path()), 1U);
  EXPECT_EQ(host_memory(root.path()).available, 700U);
}

}  // namespace vramp::test
