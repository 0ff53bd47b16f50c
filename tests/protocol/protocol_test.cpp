#include "protocol/protocol.hpp"

#include <rapidcheck/gtest.h>

#include "protocol/keeper_directory.hpp"
#include "support/support.hpp"

namespace vramp::test {
namespace {

std::string sample_packet() {
  return encode_message(
      Publish{{"name", "/source", 3, 4, {5, "content", "GPU-1", 6, 7, {8, 9}}, {10}}});
}

}  // namespace

TEST(Protocol, KeepsEveryField) {
  const BundleRecord bundle = std::get<Publish>(decode_message(sample_packet())).bundle;
  EXPECT_THAT(BundleRecord::fields(bundle),
              testing::FieldsAre("name", "/source", 3, 4, testing::_, ElementsAre(10), 0));
  EXPECT_THAT(StorageRecord::fields(bundle.storage),
              testing::FieldsAre(5, "content", "GPU-1", 6, 7, ElementsAre(8, 9), testing::_, 0,
                                 ElementsAre()));
}

TEST(Protocol, RefusesACutOrExtendedPacket) {
  const std::string packet = sample_packet();
  for (std::size_t kept = 0; kept < packet.size(); ++kept) {
    message_of(Errc::keeper_failure, [&] { decode_message(packet.substr(0, kept)); });
  }
  message_of(Errc::keeper_failure, [&] { decode_message(packet + 'x'); });
}

TEST(Protocol, NamesBothVersionsWhenTheyDiffer) {
  std::string packet = sample_packet();
  packet[4] = 99;
  EXPECT_THAT(message_of(Errc::keeper_failure, [&] { decode_message(packet); }),
              HasSubstr("version 99"));
}

RC_GTEST_PROP(Protocol, DecodesExactlyWhatWasSentOrRefuses, (unsigned position, char value)) {
  std::string packet = sample_packet();
  packet[position % packet.size()] = value;
  try {
    RC_ASSERT(encode_message(decode_message(packet)) == packet);
  } catch (const Error& error) {
    RC_ASSERT(error.code() == Errc::keeper_failure);
  }
}

TEST(KeeperDirectories, AreMadePrivate) {
  const TempFolder folder;
  KeeperDirectory::create(folder.path() / "a/b/");
  EXPECT_EQ(fs::status(folder.path() / "a/b").permissions(), fs::perms::owner_all);

  fs::permissions(folder.path() / "a/b", fs::perms::others_read, fs::perm_options::add);
  EXPECT_TRUE(KeeperDirectory::open(folder.path() / "a/b"));
  EXPECT_EQ(fs::status(folder.path() / "a/b").permissions(), fs::perms::owner_all);
}

TEST(KeeperDirectories, ThatHoldOtherThingsAreNeverChanged) {
  const TempFolder folder;
  const auto shared = folder.write("shared/notes", "").parent_path();
  fs::permissions(shared, fs::perms::all);
  EXPECT_THAT(message_of(Errc::keeper_failure, [&] { KeeperDirectory::create(shared); }),
              HasSubstr("chmod 700"));
  EXPECT_EQ(fs::status(shared).permissions(), fs::perms::all);
}

TEST(KeeperDirectories, OfAnotherUserAreRefused) {
  const TempFolder folder;
  if (chown(folder.path().c_str(), 12345, 12345) != 0) GTEST_SKIP() << "needs root";
  EXPECT_THAT(message_of(Errc::keeper_failure, [&] { KeeperDirectory::open(folder.path()); }),
              HasSubstr("user 12345"));
}

}  // namespace vramp::test
