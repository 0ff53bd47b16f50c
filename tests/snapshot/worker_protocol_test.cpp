#include "snapshot/worker_protocol.hpp"

#include "base/record.hpp"
#include "support/support.hpp"

namespace vramp::test {

TEST(WakePlans, KeepTheBytesThatSavedImagesHold) {
  using namespace std::string_view_literals;
  EXPECT_EQ(encode_record(WakePlan{7, "g", {"/m", "p"}, {{5, {{1, 2, 3, 4}}}}}),
            "vrmp\2\0\0\0\x92\x07\x1a"
            "\x08\x0e\x12\x01g\x1a\x02/m\x1a\x01p"
            "\x22\x0c\x08\x05\x12\x08\x08\x01\x10\x02\x18\x03\x20\x04"sv);
}

}  // namespace vramp::test
