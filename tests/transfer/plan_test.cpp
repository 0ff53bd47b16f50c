#include "transfer/plan.hpp"

#include <rapidcheck/gtest.h>

#include <cstring>

#include "base/sizes.hpp"
#include "support/support.hpp"
#include "transfer/fair_queue.hpp"

namespace vramp::test {

RC_GTEST_PROP(Plans, MoveEveryByteAndTouchOnlyPadding, ()) {
  constexpr std::size_t kSlot = 4 * kDiskBlock;
  const auto size = rc::gen::oneOf(rc::gen::inRange<std::size_t>(0, 1200),
                                   rc::gen::element<std::size_t>(256, 512, kSlot, (3 * kSlot) + 5));
  const auto sizes = *rc::gen::container<std::vector<std::size_t>>(size);
  const std::string file = random_bytes(6 * kMiB);
  std::string device(file.size(), '.');
  std::string expected = device;
  auto* const base = reinterpret_cast<std::byte*>(device.data());

  std::vector<FileRange> ranges;
  std::size_t offset = *rc::gen::inRange<std::size_t>(0, 2 * kSlot);
  std::size_t target = 0;
  for (const std::size_t bytes : sizes) {
    offset += *rc::gen::weightedElement<std::size_t>({{20, 0}, {1, 7}});    // A tensor left out.
    target += *rc::gen::weightedElement<std::size_t>({{20, 0}, {1, 256}});  // Someone else's bytes.
    ranges.push_back({nullptr, offset, bytes, base + target, round_up(bytes, 256) - bytes});
    expected.replace(target, bytes, file, offset, bytes);
    offset += bytes;
    target += round_up(bytes, 256);
  }

  for (const ReadChunk& chunk : plan_reads(ranges, kSlot)) {
    RC_ASSERT(chunk.block_bytes() <= kSlot);
    RC_ASSERT(chunk.skew() + chunk.target.size() <= kSlot);
    std::vector<std::byte> staged(chunk.target.size(), std::byte{'!'});
    std::memcpy(staged.data(), &file[chunk.offset], chunk.bytes);
    chunk.spread(staged);
    std::memcpy(chunk.target.data(), staged.data(), staged.size());
  }
  for (const FileRange& range : ranges) {
    for (std::byte& padding : std::span(range.target + range.bytes, range.padding)) {
      if (padding == std::byte{}) padding = std::byte{'.'};
    }
  }
  RC_ASSERT(device.compare(expected) == 0);
}

TEST(Plans, CoalesceTinyRanges) {
  std::vector<std::byte> device(std::size_t{100'000} * 256);
  std::vector<FileRange> ranges;
  for (std::size_t i = 0; i < 100'000; ++i)
    ranges.push_back({nullptr, i * 10, 10, &device[i * 256], 246});
  EXPECT_EQ(plan_reads(ranges, 4 * kMiB).size(), 7U);  // 24.4 MiB on the device.
}

TEST(FairQueues, KeepAJobsTasksInOrder) {
  FairQueue queue;
  const auto job = std::make_shared<Job>(4);
  for (const std::size_t position : {2U, 0U, 3U, 1U}) queue.push({{job, Copy{}, position}});
  std::vector<std::size_t> served;
  while (const auto task = queue.try_pop()) served.push_back(task->position);
  EXPECT_THAT(served, ElementsAre(0, 1, 2, 3));
}

TEST(FairQueues, ServeJobsInTurnAndSettleThoseThatFailed) {
  FairQueue queue;
  const auto push = [&](std::size_t tasks) {
    auto job = std::make_shared<Job>(tasks);
    queue.push(std::deque<Task>(tasks, {job, Copy{}}));
    return job;
  };
  const auto large = push(100);
  const auto small = push(2);
  const auto next = [&] { return queue.try_pop().value_or(Task{}).job; };
  EXPECT_THAT((std::vector{next(), next(), next(), next(), next()}),
              ElementsAre(large, small, large, small, large));

  large->settle(3);
  large->fail(std::make_exception_ptr(std::logic_error("stop")));
  EXPECT_EQ(next(), nullptr);
  EXPECT_THROW(large->finish(), std::logic_error);
}

}  // namespace vramp::test
