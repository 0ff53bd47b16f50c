#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <csignal>
#include <future>

#include "base/resources.hpp"
#include "support/fresh_device.hpp"

namespace vramp::test {
namespace {

/// The nameless files that this process has in `folder`.
std::vector<fs::path> parked_files(const fs::path& folder) {
  std::vector<fs::path> found;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code closed;
    if (fs::read_symlink(entry, closed).parent_path() == folder) found.push_back(entry);
  }
  return found;
}

}  // namespace

class Tags : public OnFreshDevice {
 protected:
  struct Filled {
    void* address;
    std::string content;
  };

  Filled fill(std::size_t bytes, const std::string& tag = "w") {
    Filled block{manager().allocate(bytes, {}, {.tag = tag}), random_bytes(bytes, ++seed_)};
    write(block.address, block.content);
    return block;
  }

  bool intact(const Filled& block) { return holds(block.address, block.content); }
  TagStatistics tag_statistics() { return manager().statistics().tags.at("w"); }

  TempFolder folder;

 private:
  unsigned seed_ = 0;
};
VRAMP_ON_EACH_DEVICE(Tags);

TEST_P(Tags, ParkAndWakeTogetherAtTheSameAddresses) {
  const std::array blocks{fill(100), fill((9 * kMiB) + 3), fill(300 * kKiB)};
  const Filled others = fill(kMiB, "other");
  const TagStatistics awake = tag_statistics();
  for (const fs::path& place : {fs::path(), folder.path()}) {
    manager().park("w", place);
    manager().park("w");
    EXPECT_THAT(tag_statistics(), testing::FieldsAre(awake.live, awake.live, 0, true));
    EXPECT_EQ(manager().statistics().live, kMiB);
    EXPECT_EQ(manager().statistics().reserved, 2 * kMiB);
    EXPECT_TRUE(intact(others));
    message_of(Errc::parked, [&] { fill(1); });

    manager().wake("w");
    manager().wake("w");
    EXPECT_THAT(tag_statistics(),
                testing::FieldsAre(awake.live, awake.live, awake.reserved, false));
    for (const Filled& block : blocks) EXPECT_TRUE(intact(block));
    EXPECT_THAT(parked_files(folder.path()), ElementsAre());
  }
  EXPECT_TRUE(intact(fill(kMiB)) && intact(blocks[1]));
}

TEST_P(Tags, WaitForQueuedWorkBeforeParking) {
  Stream stream(device());
  void* block = manager().allocate(8 * kMiB, stream, {.tag = "w"});
  keep_writing(stream, block, 8 * kMiB, 'a');
  stream.fill(block, std::byte{'b'}, 8 * kMiB);
  manager().park("w");
  manager().wake("w");
  EXPECT_TRUE(holds(block, std::string(8 * kMiB, 'b')));
}

TEST_P(Tags, ComeBackZeroedWhenDiscarded) {
  for (const bool parked_first : {false, true}) {
    const std::array blocks{fill(100), fill(3 * kMiB)};
    if (parked_first) manager().park("w", folder.path());
    manager().discard("w");
    EXPECT_EQ(manager().statistics().reserved, 0U);
    EXPECT_THAT(parked_files(folder.path()), ElementsAre());
    manager().wake("w");
    for (const Filled& block : blocks)
      EXPECT_TRUE(holds(block.address, std::string(block.content.size(), '\0')));
  }
}

TEST_P(Tags, CopyOnlyLiveBlocksToAPrivateNamelessFile) {
  const Stream stream(device());
  const std::array blocks{fill(kMiB), fill(20 * kMiB), fill(512)};
  EXPECT_FALSE(manager().deallocate(blocks[1].address, stream));
  Reservation reservation = manager().reserve(4 * kMiB, {.tag = "w"});
  manager().park("w", folder.path());
  const fs::path file = parked_files(folder.path()).at(0);
  EXPECT_EQ(fs::file_size(file), kMiB + 512);
  EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  EXPECT_TRUE(fs::is_empty(folder.path()));
  message_of(Errc::parked, [&] { reservation.allocate(1, {}); });

  manager().wake("w");
  write(reservation.allocate(4 * kMiB, {}), std::string(4 * kMiB, 'r'));
  EXPECT_TRUE(intact(blocks[0]) && intact(blocks[2]));
}

TEST_P(Tags, LetParkedBlocksBeFreed) {
  const std::array blocks{fill(100), fill(20 * kMiB)};
  manager().park("w", folder.path());
  EXPECT_FALSE(manager().deallocate(blocks[1].address, {}));
  EXPECT_EQ(manager().deallocate(blocks[1].address, {}), Errc::not_allocated);
  manager().wake("w");
  EXPECT_THAT(tag_statistics(), testing::FieldsAre(256, (20 * kMiB) + 256, 2 * kMiB, false));
  EXPECT_TRUE(intact(blocks[0]));

  manager().park("w", folder.path());
  EXPECT_FALSE(manager().deallocate(blocks[0].address, {}));
  EXPECT_THAT(parked_files(folder.path()), ElementsAre());
  manager().wake("w");
  EXPECT_EQ(manager().statistics().live + manager().statistics().reserved, 0U);
}

TEST_P(Tags, WakeWhollyOrNotAtAllAndCanTryAgain) {
  install_with({.base = OwnPool{.maximum = 16 * kMiB}});
  const Stream stream(device());
  const std::array blocks{fill(6 * kMiB), fill(6 * kMiB)};
  manager().park("w");
  void* in_the_way = manager().allocate(8 * kMiB, stream);
  const OutOfMemory error = out_of_memory_from([&] { manager().wake("w"); });
  EXPECT_EQ(error.limit(), Limit::pool_maximum);
  EXPECT_THAT(error.what(), HasSubstr("cannot wake tag 'w': the request needs 12.0 MiB"));
  EXPECT_THAT(manager().statistics(),
              testing::FieldsAre(8 * kMiB, 12 * kMiB, 8 * kMiB, 0, testing::_));

  EXPECT_FALSE(manager().deallocate(in_the_way, stream));
  message_of(Errc::interrupted,
             [&] { manager().wake("w", Deadline().or_when([] { return true; })); });
  EXPECT_THAT(tag_statistics(), testing::FieldsAre(12 * kMiB, 12 * kMiB, 0, true));
  manager().wake("w");
  EXPECT_TRUE(intact(blocks[0]) && intact(blocks[1]));
}

TEST_P(Tags, MakeRoomForEachOtherFromTheCallback) {
  std::string victim = "w";
  const auto park_the_victim = [&](const AllocationFailure& /*failure*/) {
    manager().park(victim);
    return true;
  };
  install(device(),
          {{.hard_limit = 8 * kMiB}, std::make_shared<const FailureCallback>(park_the_victim)});
  const Filled first = fill(6 * kMiB);
  fill(6 * kMiB, "other");
  victim = "other";
  manager().wake("w");
  EXPECT_TRUE(intact(first));
}

TEST_P(Tags, SayThatAWakeNeedsWholePieces) {
  install_with({.hard_limit = 4 * kMiB});
  fill(100);
  manager().park("w");
  manager().allocate(3 * kMiB, {});
  EXPECT_EQ(out_of_memory_from([&] { manager().wake("w"); }).needed(), 2 * kMiB);
}

TEST_P(Tags, TakeFewAddressesEach) {
  const auto addresses = [] { return read_counter("/proc/self/status", "VmSize:") * kKiB; };
  fill(1);
  const std::size_t before = addresses();
  for (int tag = 0; tag < 100; ++tag) manager().allocate(1, {}, {.tag = std::to_string(tag)});
  EXPECT_LT(addresses() - before, 8 * kGiB);
}

TEST_P(Tags, NeverLoadADamagedFile) {
  const Filled block = fill(3 * kMiB);
  manager().park("w", folder.path());
  const Descriptor file = Descriptor::open(parked_files(folder.path()).at(0), O_RDWR);
  const std::size_t at = (2 * kMiB) + 5;
  write_at(file.get(), bytes_of(std::string(1, static_cast<char>(~block.content[at]))), at, "");
  EXPECT_THAT(message_of(Errc::invalid_file, [&] { manager().wake("w"); }),
              HasSubstr("are damaged at offset 2097152"));
  EXPECT_EQ(manager().statistics().reserved, 0U);
  write_at(file.get(), bytes_of(block.content.substr(at, 1)), at, "");
  manager().wake("w");
  EXPECT_TRUE(intact(block));
}

TEST_P(Tags, StayAwakeWhenTheyCannotBeParked) {
  const Filled block = fill(3 * kMiB);
  EXPECT_THAT(message_of(Errc::not_found, [&] { manager().park("w", folder.path() / "absent"); }),
              AllOf(HasSubstr("cannot park tag 'w'"), HasSubstr("absent")));

  rlimit before{};
  getrlimit(RLIMIT_FSIZE, &before);
  const rlimit as_if_full{kMiB, before.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &as_if_full);
  message_of(std::make_error_code(std::errc::file_too_large),
             [&] { manager().park("w", folder.path()); });
  setrlimit(RLIMIT_FSIZE, &before);
  std::signal(SIGXFSZ, handler);

  message_of(Errc::interrupted,
             [&] { manager().park("w", {}, Deadline().or_when([] { return true; })); });
  for (const char* unknown : {"", "typo"})
    message_of(Errc::not_found, [&] { manager().park(unknown); });
  EXPECT_FALSE(tag_statistics().parked);
  EXPECT_TRUE(intact(block));
}

TEST_P(Tags, ReturnHostMemoryAfterWaking) {
  constexpr std::size_t kBytes = 64 * kMiB;
  const auto is_resident = [](std::size_t kibibytes) {
    return read_counter("/proc/self/status", "RssAnon:") > kibibytes;
  };
  if (GetParam() == "host") GTEST_SKIP() << "there the blocks themselves are host memory";
  manager().allocate(kBytes, {}, {.tag = "w"});
  manager().park("w");
  manager().wake("w");  // The ring exists from here on.
  const std::size_t halfway = read_counter("/proc/self/status", "RssAnon:") + (kBytes / 2 / kKiB);
  manager().park("w");
  EXPECT_TRUE(is_resident(halfway));
  manager().wake("w");
  EXPECT_FALSE(is_resident(halfway));
}

TEST_P(Tags, SurviveRacingParksWakesAndFrees) {
  const Filled kept = fill(3 * kMiB);
  std::vector<void*> doomed;
  while (doomed.size() < 40) doomed.push_back(manager().allocate(100 * kKiB, {}, {.tag = "w"}));
  const auto cycle = [&](std::size_t first) {
    for (std::size_t i = first; i < doomed.size(); i += 2) {
      manager().park("w");
      EXPECT_FALSE(manager().deallocate(doomed[i], {}));
      manager().wake("w");
    }
  };
  auto other = std::async(std::launch::async, cycle, 1);
  cycle(0);
  other.get();
  manager().trim();
  EXPECT_EQ(manager().statistics().live, 3 * kMiB);
  EXPECT_TRUE(intact(kept));
}

}  // namespace vramp::test
