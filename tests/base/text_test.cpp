#include "base/text.hpp"

#include <rapidcheck/gtest.h>

#include "support/support.hpp"

namespace vramp::test {

TEST(Text, PrintableKeepsLettersOfEveryScript) {
  EXPECT_EQ(printable("modèle 模型 🦙 a\\b"), "modèle 模型 🦙 a\\b");
}

TEST(Text, PrintableEscapesWhatSteersATerminal) {
  EXPECT_EQ(printable("a\x1b[2J\r\n\x7f"), "a\\x1b[2J\\x0d\\x0a\\x7f");
  EXPECT_EQ(printable("\xc2\x9b"), "\\u009b");
  EXPECT_EQ(printable(std::string{'\xe2', '\x80', '\xae'}), "\\u202e");
}

TEST(Text, PrintableEscapesInvalidUtf8) {
  EXPECT_EQ(printable("\xff"), "\\xff");
  EXPECT_EQ(printable("\xe0\x80\x9b"), "\\xe0\\x80\\x9b");  // An overlong escape.
  EXPECT_EQ(printable("\xed\xa0\x80"), "\\xed\\xa0\\x80");  // A surrogate.
  EXPECT_EQ(printable("\xe6\xa8"), "\\xe6\\xa8");
}

RC_GTEST_PROP(Text, PrintableIsValidStableAndFreeOfControls, (const std::vector<char>& raw)) {
  const std::string shown = printable({raw.data(), raw.size()});
  RC_ASSERT(is_utf8(shown));
  RC_ASSERT(printable(shown) == shown);
  for (const char byte : shown) RC_ASSERT(static_cast<unsigned char>(byte) >= 0x20);
}

TEST(Text, QuoteShortensVeryLongText) {
  const auto quoted = quote("start" + std::string(100'000, 'x') + "end");
  EXPECT_LT(quoted.size(), 1100U);
  EXPECT_THAT(quoted, AllOf(testing::StartsWith("'start"), testing::EndsWith("end'")));
}

TEST(Text, SizesUseBinaryUnits) {
  EXPECT_EQ(human_bytes(0), "0 B");
  EXPECT_EQ(human_bytes(1536), "1.5 KiB");
  EXPECT_EQ(human_bytes((1U << 20U) - 1), "1.0 MiB");
  EXPECT_EQ(human_bytes(UINT64_MAX), "16.0 EiB");
}

TEST(Errors, CarryTheCodeTheSubjectAndTheAdvice) {
  Error error(Errc::invalid_file, "a\nb", "a\nb is bad", "Fix it.");
  error.add_context("cannot load");
  EXPECT_STREQ(error.what(), "cannot load: a\\x0ab is bad.\nFix it.");
  EXPECT_EQ(error.subject(), "a\nb");
  EXPECT_EQ(error.code().message(), "invalid file");
}

}  // namespace vramp::test
