#include <cuda.h>
#include <sys/wait.h>
#include <unistd.h>

#include <sstream>
#include <unordered_set>

#include "base/sizes.hpp"
#include "support/support.hpp"
#include "suspend/footprint.hpp"
#include "suspend/peers.hpp"
#include "vramp/vramp.h"

namespace vramp::test {

TEST(ProcessStates, KeepTheDriversNumbersAndUnknownOnes) {
  EXPECT_EQ(to_process_state(CU_PROCESS_STATE_RUNNING), ProcessState::running);
  EXPECT_EQ(to_native<CUprocessState>(ProcessState::checkpointed), CU_PROCESS_STATE_CHECKPOINTED);
  std::ostringstream printed;
  std::unordered_set<ProcessState> distinct;
  for (const std::uint32_t value : {0U, 1U, 2U, 3U, 3U, 4U, 5U, UINT32_MAX}) {
    printed << *distinct.insert(static_cast<ProcessState>(value)).first << ' ';
  }
  EXPECT_EQ(
      printed.str(),
      "running locked checkpointed failed failed checkpointing restoring unknown(4294967295) ");
  EXPECT_EQ(distinct.size(), 7U);
  EXPECT_EQ(checked_process_state(5), ProcessState::restoring);
  message_of(Errc::invalid_argument, [] { checked_process_state(6); });
  message_of(Errc::invalid_argument, [] { checked_process_state(VRAMP_PROCESS_PARKED); });
  EXPECT_EQ(to_string(static_cast<ProcessState>(VRAMP_PROCESS_PARKED)), "parked");

  std::array<char, 32> name{};
  EXPECT_EQ(vramp_process_state_name(7, name.data(), name.size()), VRAMP_OK);
  EXPECT_STREQ(name.data(), "unknown(7)");
  EXPECT_EQ(vramp_check_process_state(VRAMP_PROCESS_FAILED), VRAMP_OK);
  EXPECT_EQ(vramp_check_process_state(7), VRAMP_INVALID_ARGUMENT);
}

TEST(Processes, AreGoneOnceTheyHaveExited) {
  const pid_t child = fork();
  if (child == 0) {
    pause();
    _exit(0);
  }
  const Process process(child);
  EXPECT_THAT(Process(getpid()).handle().descendants(), testing::Contains(child));
  kill(child, SIGKILL);
  EXPECT_TRUE(eventually([&] { return !process.handle().alive(); }));
  message_of(Errc::not_found, [&] { process.unlock(); });
  waitpid(child, nullptr, 0);
  EXPECT_EQ(vramp_suspend(child, 0, nullptr), VRAMP_NOT_FOUND);
  message_of(Errc::invalid_argument, [] { Process(-1); });
}

TEST(Processes, OfAnotherUserAreRefused) {
  EXPECT_TRUE(passes_in_child([] {
    if (geteuid() == 0) {
      ASSERT_EQ(setuid(65534), 0);
    }
    EXPECT_THAT(
        message_of(std::make_error_code(std::errc::operation_not_permitted), [] { Process(1); }),
        HasSubstr("belongs to user"));
  }));
}

TEST(Footprints, AskForAMarginThatTheGpuCanGive) {
  using testing::Pair;
  const std::vector<GpuUsage> gpus{{"a", {0, 100 * kGiB}, {}}, {"b", {0, 10 * kGiB}, {}}};
  const auto needs = [&](const std::vector<Checkpointed>& processes) {
    return room_needed(processes, {}, gpus);
  };
  const Checkpointed roomy{{{{"a", kGiB, 50 * kGiB}}, 0}, 99 * kGiB};
  const Checkpointed tight{{{{"a", 2 * kGiB, kMiB}, {"b", kGiB, kGiB}}, 0}, 0};
  EXPECT_THAT(needs({roomy}), ElementsAre(Pair("a", kGiB + (256 * kMiB))));
  EXPECT_THAT(needs({roomy, tight}),
              ElementsAre(Pair("a", (3 * kGiB) + kMiB), Pair("b", kGiB + (256 * kMiB))));

  EXPECT_THAT(room_needed(std::array{roomy}, {{"a", 5 * kGiB}, {"b", kGiB}}, gpus),
              ElementsAre(Pair("a", (6 * kGiB) + (256 * kMiB)), Pair("b", kGiB)));

  const Checkpointed without_a_context{{{}, 5 * kGiB}, (5 * kGiB) + kMiB};
  const Checkpointed unlisted{{{}, 5 * kGiB}, 25 * kGiB};
  EXPECT_THAT(needs({without_a_context}), ElementsAre());
  EXPECT_THAT(needs({unlisted}),
              ElementsAre(Pair("a", (20 * kGiB) + (256 * kMiB)), Pair("b", 10 * kGiB / 100 * 95)));
}

TEST(Peers, AreOnAnotherHostOnlyIfConnectedInBothDirections) {
  // This host is 10.0.0.1, and listens on port 0x1F40. Sockets are named by their inodes.
  const auto peer_with = [](const std::set<std::string>& sockets) {
    std::istringstream connections(
        "  sl  local_address rem_address   st tx_queue rx_queue tr tm->when retrnsmt uid\n"
        "0: 00000000:1F40 00000000:0000 0A 00000000:00000000 00:00000000 00000000 0 0 1 1\n"
        "1: 0100000A:1F40 0200000A:C001 01 00000000:00000000 00:00000000 00000000 0 0 2 1\n"
        "2: 0100000A:C002 0200000A:1F40 01 00000000:00000000 00:00000000 00000000 0 0 3 1\n"
        "3: 0100000A:C003 0300000A:1538 01 00000000:00000000 00:00000000 00000000 0 0 4 1\n"
        "4: 0100000A:1F40 0100000A:C004 01 00000000:00000000 00:00000000 00000000 0 0 5 1\n"
        "5: 0100000A:C005 0100000A:1F41 01 00000000:00000000 00:00000000 00000000 0 0 6 1\n");
    std::set<std::string> files;
    for (const std::string& inode : sockets) files.insert("socket:[" + inode + "]");
    return peer_on_another_host(connections, files).value_or("none");
  };
  EXPECT_EQ(peer_with({"1", "2", "3"}), "10.0.0.2");
  EXPECT_EQ(peer_with({"1", "2", "4"}), "none");
  EXPECT_EQ(peer_with({"1", "5", "6"}), "none");
}

}  // namespace vramp::test
