

#include <map>
#include <thread>

#include "io/io_support.hpp"

namespace vramp::test {
namespace {

/// Fails the test if a cookie comes twice, or an event comes after them.
std::map<std::uint64_t, BatchEvent> all_events(Batch& batch, std::size_t count,
                                               std::size_t at_a_time) {
  std::map<std::uint64_t, BatchEvent> events;
  for (std::vector<BatchEvent> some; !(some = batch.status(at_a_time, at_a_time)).empty();) {
    EXPECT_LE(some.size(), at_a_time);
    for (const BatchEvent& event : some) EXPECT_TRUE(events.emplace(event.cookie, event).second);
  }
  EXPECT_EQ(events.size(), count);
  return events;
}

}  // namespace

using Batches = OnEachEngine;
VRAMP_ON_EACH_ENGINE(Batches);

TEST_P(Batches, Take128EntriesOf1MiBAndNotOneMore) {
  const std::string contents = random_bytes(kMiB + 128);
  const File file = file_with(contents);
  const Region region = Region::create(device(), 128 * kMiB);
  std::vector<BatchEntry> entries;
  for (std::size_t i = 0; i < 129; ++i)
    entries.push_back({Opcode::read, file, region.data() + (i % 128 * kMiB), kMiB, i, i});
  Batch batch(128);
  message_of(OpError::batch_full, [&] { batch.submit(entries); });
  EXPECT_TRUE(batch.status(1).empty());
  batch.submit(std::span(entries).first(128));
  message_of(OpError::batch_full, [&] { batch.submit(std::span(entries).last(1)); });
  for (const auto& [cookie, event] : all_events(batch, 128, 128)) {
    EXPECT_EQ(event.bytes, kMiB);
    EXPECT_TRUE(read_back(device(), entries[cookie].buffer, kMiB) == contents.substr(cookie, kMiB));
  }
}

TEST_P(Batches, GiveMixedEntriesOneEventEach) {
  const std::string contents = random_bytes(3 * kMiB);
  const File file = file_with(contents);
  const File read_only = File::open(folder_.path() / "file", {.engine = engine()});
  const File output = File::open(folder_.path() / "output", {OpenMode::write, true, engine()});
  const Region region = region_with(std::string(4 * kMiB, '.'));
  std::vector<BatchEntry> entries;
  std::size_t end = 0;
  for (std::size_t i = 0; i < 60; end += entries[i++].bytes)
    entries.push_back(
        {Opcode::read, file, region.data() + end, i % 20 == 7 ? 600000 : i * 701, end, i});
  entries.push_back({Opcode::read, file, region.data() + end, (4 * kMiB) - end, end, 60});
  entries.push_back({Opcode::write, read_only, region.data(), 1, 0, 61});
  Batch batch(64);
  batch.submit(entries);
  auto events = all_events(batch, 62, 3);
  for (std::size_t i = 0; i < 60; ++i) EXPECT_EQ(events[i].bytes, entries[i].bytes);
  EXPECT_EQ(events[60].status, Status::complete);
  EXPECT_EQ(events[60].bytes, contents.size() - end);  // It crosses the end of the file.
  EXPECT_EQ(events[61].status, Status::invalid);
  EXPECT_EQ(events[61].error, OpError::invalid_file_open_flag);
  EXPECT_TRUE(contents_of(region, contents.size() + 1) == contents + '.');

  entries.erase(entries.begin() + 60, entries.end());
  for (BatchEntry& entry : entries)
    entry = {Opcode::write, output, entry.buffer, entry.bytes, entry.offset, entry.cookie};
  batch.submit(entries);
  all_events(batch, 60, 60);
  fs::rename(folder_.path() / "output", folder_.path() / "file");
  EXPECT_TRUE(on_disk() == contents.substr(0, end));
}

TEST_P(Batches, ReportAFailedTransfer) {
  const File file = file_with("");
  const Region region = Region::create(device(), kMiB);
  Batch batch(2);
  // No file system that these tests run on has files so long.
  const std::uint64_t far = INT64_MAX - (2 * kMiB);
  batch.submit(std::array{BatchEntry{Opcode::write, file, region.data(), 10, far, 0},
                          BatchEntry{Opcode::write, file, region.data(), kMiB, far, 1}});
  for (const auto& [cookie, event] : all_events(batch, 2, 1)) {
    EXPECT_EQ(event.status, Status::failed);
    EXPECT_EQ(event.bytes, 0U);
    EXPECT_TRUE(event.error);
  }
}

TEST_P(Batches, StopLargeEntriesAndThenTouchNothing) {
  if (engine() == Engine::gds && gds_library_setting() == "libfake_cufile.so")
    GTEST_SKIP() << "the fake would stage gigabytes";
  constexpr std::size_t kBytes = 512 * kMiB;
  const File file = file_with("");
  fs::resize_file(folder_.path() / "file", kBytes);
  const Region region = Region::create(device(), kBytes);
  Stream stream(device());
  for (const bool destroys : {false, true}) {
    std::optional<Batch> batch(std::in_place, 40);
    batch->submit(std::vector<BatchEntry>(40, {Opcode::read, file, region.data(), kBytes}));
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    if (destroys) {
      batch.reset();
    } else {
      batch->cancel();
      const auto events = batch->status(40);
      EXPECT_EQ(events.size(), 40U);
      // More than those that had no thread yet.
      EXPECT_GT(std::ranges::count(events, Status::canceled, &BatchEvent::status), 24);
    }
    stream.fill(region.data(), std::byte{'.'}, 64 * kMiB);
    stream.synchronize();
    EXPECT_TRUE(contents_of(region, 64 * kMiB) == std::string(64 * kMiB, '.'));
  }
}

// Under ThreadSanitizer, a touch after the event is a race with the check.
TEST(BatchRaces, CancelMeetsCompletionTenThousandTimes) {
  const TempFolder folder;
  const File file = File::open(folder.write("file", std::string(300 * kKiB, 'x')));
  std::array<std::string, 3> buffers{".", ".", std::string(300 * kKiB, '.')};
  std::map<Status, int> seen;
  Batch batch(3);
  for (std::size_t round = 0; round < 10000; ++round) {
    std::vector<BatchEntry> entries;
    for (std::size_t i = 0; i < (round % 50 == 0 ? 3U : 2U); ++i) {
      buffers[i].back() = '.';
      entries.push_back({Opcode::read, file, buffers[i].data(), buffers[i].size(), 0, i});
    }
    batch.submit(entries);
    if (round % 2 == 0) std::this_thread::sleep_for(std::chrono::microseconds(round % 61));
    batch.cancel();
    for (const auto& [cookie, event] : all_events(batch, entries.size(), 3)) {
      ++seen[event.status];
      if (cookie < 2 || event.status == Status::complete) {
        ASSERT_EQ(buffers[cookie].back(), event.status == Status::complete ? 'x' : '.');
      }
    }
  }
  EXPECT_THAT(seen, ElementsAre(testing::Key(Status::canceled), testing::Key(Status::complete)));
}

}  // namespace vramp::test
