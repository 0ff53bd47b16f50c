// The keeper as a process: its life, its death, and clients that misbehave.

#include <poll.h>

#include <future>

#include "base/resources.hpp"
#include "protocol/keeper_directory.hpp"
#include "support/own_keeper.hpp"

namespace vramp::test {

class Keeper : public testing::Test, protected OwnKeeper {
 protected:
  LoadResult load_model(const std::string& name, const std::string& content = "weights") {
    return load(folder.write(name + ".safetensors", model_file({{"w", content}})), name,
                Device::open("host"));
  }

  [[nodiscard]] Descriptor raw_connection() const {
    return connect_to(KeeperDirectory::create(directory).socket());
  }

  static std::size_t pieces_held_by(pid_t process) {
    std::size_t pieces = 0;
    for (const auto& entry : fs::directory_iterator(text("/proc/{}/fd", process))) {
      std::error_code closed;
      if (fs::read_symlink(entry, closed).native().find("vramp-memory") != std::string::npos)
        ++pieces;
    }
    return pieces;
  }
};

TEST_F(Keeper, IsNotStartedJustToSayThatThereIsNothing) {
  EXPECT_THAT(names(), ElementsAre());
  message_of(Errc::not_found, [] { attach("absent"); });
  message_of(Errc::not_found, [] { drop("absent"); });
  EXPECT_FALSE(fs::exists(directory));
}

TEST_F(Keeper, FreesOnDropAndExitsWhenItHoldsNothing) {
  load_model("a");
  load_model("b");
  const pid_t keeper = pid();
  EXPECT_EQ(pieces_held_by(keeper), 2U);
  drop("a");
  EXPECT_EQ(pieces_held_by(keeper), 1U);
  std::optional still_attached = attach("b");
  drop("b");
  EXPECT_EQ(pieces_held_by(keeper), 0U);
  EXPECT_EQ(read_back(still_attached->at("w")), "weights");
  still_attached.reset();
  EXPECT_TRUE(eventually([&] { return has_exited(keeper); }));
  EXPECT_EQ(load_model("a").bundle.generation, 1U);
}

TEST_F(Keeper, ExitsWhenItsDirectoryIsRemoved) {
  load_model("a");
  const pid_t keeper = pid();
  fs::remove_all(directory);
  EXPECT_TRUE(eventually([&] { return has_exited(keeper); }));
}

TEST_F(Keeper, MakesItsSocketAgain) {
  load_model("a");
  fs::remove(directory / "keeper.sock");
  EXPECT_THAT(names(), ElementsAre("a"));
}

TEST_F(Keeper, WorksInADirectoryTooDeepForASocketAddress) {
  const ScopedVariable deep("VRAMP_DIR", directory / std::string(200, 'd') / "é ü");
  load_model("a");
  EXPECT_EQ(read_back(attach("a").at("w")), "weights");
}

TEST_F(Keeper, WhenKilledIsGivenWhatIsAttachedAndForgetsTheRest) {
  load_model("attached", "old");
  load_model("attached", "newer");
  load_model("unused");
  load(folder.path() / "attached.safetensors", "alias", Device::open("host"));
  std::optional bundle = attach("attached");
  for (int deaths = 0; deaths < 3; ++deaths) {
    kill_keeper();
    EXPECT_THAT(names(), ElementsAre("alias", "attached"));
    EXPECT_EQ(list_bundles().at(1).generation, 2U);
    EXPECT_EQ(list_bundles().at(1).users, 1U);
  }
  EXPECT_EQ(read_back(bundle->at("w")), "newer");
  bundle.reset();
  EXPECT_EQ(read_back(attach("alias").at("w")), "newer");
}

TEST_F(Keeper, WhenKilledBringsBackNeitherADroppedNameNorAnOldGeneration) {
  load_model("dropped");
  load_model("changed", "old");
  const std::array held{attach("dropped"), attach("changed")};
  drop("dropped");
  load_model("changed", "newer");
  const Bundle current = attach("changed");
  kill_keeper();
  EXPECT_THAT(names(), ElementsAre("changed"));
  EXPECT_EQ(read_back(attach("changed").at("w")), "newer");
  EXPECT_EQ(read_back(held[1].at("w")), "old");
  EXPECT_TRUE(eventually([] { return request_listing({}).dropped.size() == 2; }));
}

TEST_F(Keeper, RefusesALateHandoverOfANameDroppedMeanwhile) {
  load_model("a");
  load_model("b");
  // With no lease, this is a holder that is slow to hand over.
  Attachment slow = request_attachment("a", {});
  const Bundle keeps_a_keeper = attach("b");
  kill_keeper();
  drop("a");
  const auto reply = slow.connection.request(StorageHandover{slow.bundle}, slow.descriptors, {});
  EXPECT_TRUE(reply && std::holds_alternative<Retired>(reply->message));
  EXPECT_THAT(names(), ElementsAre("b"));
}

TEST_F(Keeper, SaysSoWhileAHolderHasNotHandedOver) {
  load_model("a");
  Attachment slow = request_attachment("a", {});
  kill_keeper();
  EXPECT_THAT(message_of(Errc::keeper_failure, [] { attach("a"); }),
              HasSubstr("not handed it over"));
  slow.connection.request(StorageHandover{slow.bundle}, slow.descriptors, {});
  EXPECT_EQ(read_back(attach("a").at("w")), "weights");
}

TEST_F(Keeper, KilledDuringALoadIsReplacedForThePublication) {
  const auto file = folder.write("m.safetensors", model_file({{"w", "weights"}}));
  bool killed = false;
  load(file, "m", Device::open("host"), {.progress = [&](auto /*done*/, auto /*total*/) {
         if (!std::exchange(killed, true)) kill_keeper();
       }});
  EXPECT_EQ(read_back(attach("m").at("w")), "weights");
}

TEST_F(Keeper, IgnoresADamagedLedger) {
  KeeperDirectory::create(directory);
  folder.write("keeper/ledger", random_bytes(100));
  EXPECT_THAT(names(), ElementsAre());
  EXPECT_EQ(load_model("a").bundle.generation, 1U);
}

TEST_F(Keeper, LosesOnlyTheNameWhoseFileInTheLedgerIsDamaged) {
  load_model("a");
  const std::set<fs::path> files_of_a(fs::directory_iterator(directory / "ledger"), {});
  load_model("b");
  park("a");
  park("b");
  for (const fs::path& file : files_of_a) folder.write(file, random_bytes(100));
  kill_keeper();
  EXPECT_THAT(names(), ElementsAre("b"));
}

TEST_F(Keeper, PassesTheTurnOnWhenALoaderGoes) {
  BundleRecord wanted;
  wanted.name = "a";
  std::optional<LoadClaim> first(std::in_place, Claim{wanted}, Deadline());
  EXPECT_THAT(message_of(Errc::timed_out,
                         [&] { LoadClaim({wanted}, Deadline::after(std::chrono::seconds(1))); }),
              HasSubstr(text("process {} to finish loading 'a'", getpid())));
  auto second = std::async(std::launch::async, [&] { return load_model("a"); });
  first.reset();
  EXPECT_FALSE(second.get().reused);
}

TEST_F(Keeper, IsUnharmedByGarbageAndByClientsThatNeverRead) {
  load_model("a");
  const pid_t keeper = pid();
  const Descriptor flooding = raw_connection();
  for (int i = 0; i < 5000; ++i) send_packet(flooding, encode_message(List{}), {});
  BundleRecord no_memory;
  no_memory.name = "b";
  no_memory.storage.piece_sizes = {1};
  for (const std::string& packet :
       {random_bytes(500), encode_message(Done{}), encode_message(Attach{""}),
        encode_message(Publish{no_memory}), encode_message(Offer{no_memory}),
        encode_message(AwaitName{""})}) {
    const Descriptor client = raw_connection();
    send_packet(client, packet, {});
    wait_for(client.get(), POLLIN, {}, "the reply");
    Packet reply;
    ASSERT_EQ(receive_packet(client, reply), SocketStatus::done);
    EXPECT_TRUE(std::holds_alternative<Failure>(decode_message(reply.bytes)));
  }
  EXPECT_THAT(names(), ElementsAre("a"));
  EXPECT_EQ(pid(), keeper);
}

TEST_F(Keeper, LetsNoProcessTakeAllItsDescriptors) {
  load_model("a");
  const pid_t keeper = pid();
  raise_process_limit(RLIMIT_NOFILE);
  std::vector<Descriptor> flood;
  while (flood.size() < 1100) {
    if (Descriptor connection = raw_connection()) flood.push_back(std::move(connection));
  }
  wait_for(flood.back().get(), POLLIN, {}, "the refusal");
  EXPECT_LT(std::ranges::distance(fs::directory_iterator(text("/proc/{}/fd", keeper))), 1060);
  if (!kChildrenMayStartThreads) return;
  EXPECT_TRUE(passes_in_child([] { EXPECT_THAT(names(), ElementsAre("a")); }));
}

TEST_F(Keeper, RefusesAnotherUser) {
  if (geteuid() != 0) GTEST_SKIP() << "needs root";
  load_model("a");

  fs::permissions(directory / "keeper.sock", fs::perms::all);
  fs::permissions(directory, fs::perms::group_exec | fs::perms::others_exec, fs::perm_options::add);
  EXPECT_TRUE(passes_in_child([&] {
    ASSERT_EQ(chdir(directory.c_str()), 0);
    ASSERT_EQ(setuid(65534), 0);
    const Descriptor client = connect_to("keeper.sock");
    ASSERT_TRUE(client);
    send_packet(client, encode_message(Attach{"a"}), {});
    wait_for(client.get(), POLLIN, {}, "the refusal");
    Packet reply;
    EXPECT_EQ(receive_packet(client, reply), SocketStatus::closed);
  }));
}

TEST_F(Keeper, ListsMoreThanASocketHolds) {
  const auto file = folder.write(std::string(200, 'm'), model_file({{"w", "weights"}}));
  for (int i = 0; i < 400; ++i) load(file, text("{:0200}", i), Device::open("host"));
  EXPECT_EQ(names().size(), 400U);
  EXPECT_EQ(pieces_held_by(pid()), 1U);
}

TEST_F(Keeper, DoesNotCountAForkedChildUntilItAttachesItself) {
  if (!kChildrenMayStartThreads) GTEST_SKIP() << "not under ThreadSanitizer";
  load_model("a");
  std::optional inherited = attach("a");
  EXPECT_TRUE(passes_in_child([&] {
    EXPECT_EQ(pieces_held_by(getpid()), 0U);
    message_of(Errc::forked, [&] { std::ignore = inherited->at("w"); });
    inherited.reset();
    const Bundle own = attach("a");
    EXPECT_EQ(read_back(own.at("w")), "weights");
    EXPECT_EQ(list_bundles().at(0).users, 2U);
  }));
  EXPECT_EQ(list_bundles().at(0).users, 1U);
}

}  // namespace vramp::test
