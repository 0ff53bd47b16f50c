#include "protocol/protocol.hpp"

#include <rapidcheck/gtest.h>

#include "base/record.hpp"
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
  EXPECT_THAT(bundle,
              testing::FieldsAre("name", "/source", 3, 4, testing::_, ElementsAre(10), false));
  EXPECT_THAT(bundle.storage, testing::FieldsAre(5, "content", "GPU-1", 6, 7, ElementsAre(8, 9),
                                                 testing::_, false, ElementsAre(), testing::_));
}

TEST(Protocol, RefusesACutOrExtendedPacket) {
  const std::string packet = sample_packet();
  for (std::size_t kept = 0; kept < packet.size(); ++kept) {
    message_of(Errc::keeper_failure, [&] { decode_message(packet.substr(0, kept)); });
  }
  message_of(Errc::keeper_failure, [&] { decode_message(packet + 'x'); });
}

TEST(Protocol, SaysHowToReplaceAKeeperOfTheFirstRelease) {
  std::string packet = sample_packet();
  packet[4] = 1;
  EXPECT_THAT(message_of(Errc::keeper_failure, [&] { decode_message(packet); }),
              HasSubstr("vramp keeper --stop"));
}

TEST(Protocol, KeepsItsBytes) {
  using namespace std::string_view_literals;
  EXPECT_EQ(encode_message(Grant{300, {{"g", -2}}}),
            "vrmp\2\0\0\0\x7a\x0a\x08\xac\x02\x12\x05\x0a\x01g\x10\x03"sv);
}

TEST(Protocol, SkipsWhatALaterVersionAdds) {
  const std::string fields = encode_fields(Grant{7, {}}) + "\x9a\x01\x03new";
  EXPECT_EQ(std::get<Grant>(decode_message(Envelope{15, fields}.encode())).serial, 7U);
  EXPECT_TRUE(
      std::holds_alternative<UnknownMessage>(decode_message(Envelope{99, fields}.encode())));
}

TEST(Protocol, GivesDefaultsForWhatAnEarlierVersionLacks) {
  const auto headroom = std::get<Headroom>(decode_message(Envelope{20, "\x08\x06"}.encode()));
  EXPECT_EQ(headroom.ceiling, 3);
  EXPECT_EQ(headroom.budget, kNever);
}

TEST(Protocol, RefusesAFieldOfAnotherTypeOrBeyondItsRange) {
  for (const std::string_view fields : {"\x0a\x01x", "\x20\x02"})
    message_of(Errc::keeper_failure, [&] { decode_message(Envelope{20, fields}.encode()); });
}

RC_GTEST_PROP(Protocol, RefusesDamageOrDecodesWhatItCanSendOn, (unsigned position, char value)) {
  std::string packet = sample_packet();
  packet[position % packet.size()] = value;
  try {
    const std::string again = encode_message(decode_message(packet));
    RC_ASSERT(encode_message(decode_message(again)) == again);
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
