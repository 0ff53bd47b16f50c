#include <rapidcheck/gtest.h>

#include <numeric>

#include "format/invariants.hpp"
#include "support/support.hpp"

namespace vramp::test {
namespace {

using namespace std::string_literals;

std::string refusal_of(const std::string& file) {
  return message_of(Errc::invalid_file, [&] { parse_whole_file(file); });
}

std::string one_tensor(std::string_view fields, std::size_t data_bytes) {
  return raw_file(text(R"({{"t":{{{}}}}})", fields), std::string(data_bytes, 'x'));
}

Header arbitrary_header() {
  const auto letter = rc::gen::element<std::string>("a", "b", ".", " ", "\"", "\\", "\n", "\x1b",
                                                    "é", "模", "🦙", "\0"s);
  const auto word =
      rc::gen::map(rc::gen::container<std::vector<std::string>>(letter), [](const auto& letters) {
        return std::accumulate(letters.begin(), letters.end(), std::string());
      });
  Header header;
  header.metadata =
      *rc::gen::resize(4, rc::gen::container<std::map<std::string, std::string>>(word, word));
  std::uint64_t end = 0;
  for (const auto& name : *rc::gen::resize(12, rc::gen::container<std::set<std::string>>(word))) {
    const auto dtype = static_cast<DType>(*rc::gen::resize(100, rc::gen::inRange(0, 22)));
    auto shape = *rc::gen::resize(3, rc::gen::container<std::vector<std::int64_t>>(
                                         rc::gen::element<std::int64_t>(0, 1, 2, 5)));
    if (bits_per_element(dtype) < 8) shape.push_back(4);
    const std::uint64_t bytes = tensor_bytes(dtype, shape).value_or(0);
    header.tensors.push_back({name, dtype, shape, end, end + bytes});
    end += bytes;
  }
  return header;
}

std::string file_of(const Header& header) {
  return encode_header(header) +
         std::string(header.tensors.empty() ? 0 : header.tensors.back().end, 'x');
}

}  // namespace

RC_GTEST_PROP(Headers, SurviveARoundTrip, ()) {
  const Header header = arbitrary_header();
  RC_ASSERT(parse_whole_file(file_of(header)) == header);
}

RC_GTEST_PROP(Headers, AreRefusedWhenTheFileIsCutOrExtended, ()) {
  const std::string file = file_of(arbitrary_header());
  const auto kept = *rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, file.size()));
  RC_ASSERT_THROWS_AS(parse_whole_file(file.substr(0, kept)), Error);
  RC_ASSERT_THROWS_AS(parse_whole_file(file + 'x'), Error);
}

RC_GTEST_PROP(Headers, AreSoundOrRefusedAfterAnyDamage, ()) {
  std::string file = file_of(arbitrary_header());
  for (int edits = *rc::gen::inRange(1, 4); edits > 0; --edits) {
    file[*rc::gen::resize(100, rc::gen::inRange<std::size_t>(0, file.size()))] =
        *rc::gen::oneOf(rc::gen::arbitrary<char>(), rc::gen::elementOf("0123456789{}[],\"- "s));
  }
  RC_ASSERT(parses_soundly(file));
}

TEST(Headers, HaveTheTypesAndWidthsOfTheReferenceLibrary) {
  const std::map<unsigned, std::vector<std::string>> by_bits{
      {4, {"F4"}},
      {6, {"F6_E2M3", "F6_E3M2"}},
      {8, {"BOOL", "U8", "I8", "F8_E5M2", "F8_E4M3", "F8_E8M0", "F8_E4M3FNUZ", "F8_E5M2FNUZ"}},
      {16, {"I16", "U16", "F16", "BF16"}},
      {32, {"I32", "U32", "F32"}},
      {64, {"C64", "F64", "I64", "U64"}}};
  for (const auto& [bits, names] : by_bits) {
    for (const std::string& name : names) {
      const auto file =
          one_tensor(text(R"("dtype":"{}","shape":[8],"data_offsets":[0,{}])", name, bits), bits);
      EXPECT_EQ(to_string(parse_whole_file(file).tensors.at(0).dtype), name);
    }
  }
}

TEST(Headers, MayBeUnusual) {
  const auto count = [](const std::string& file) { return parse_whole_file(file).tensors.size(); };
  EXPECT_EQ(count(raw_file("{}")), 0U);
  EXPECT_EQ(count(raw_file(" \n{\"__metadata__\":null}  ")), 0U);
  EXPECT_EQ(count(one_tensor(R"("dtype":"F32","shape":[],"data_offsets":[0,4])", 4)), 1U);
  EXPECT_EQ(count(one_tensor(R"("dtype":"F32","shape":[9,0],"data_offsets":[0,0])", 0)), 1U);
  EXPECT_EQ(count(one_tensor(
                R"("x":{"shape":[[1.5]]},"data_offsets":[0,1],"shape":[1],"dtype":"U8")", 1)),
            1U);
  EXPECT_EQ(count(raw_file(R"({"t":["U8",[1],[0,1]]})", "x")), 1U);
}

TEST(Headers, MayHaveALengthThatLooksLikeAnotherFormat) {
  for (const std::size_t length : {0x3CU, 0x280U, 0x4B50U}) {  // "<", a pickle's opcode, "PK".
    EXPECT_EQ(parse_whole_file(raw_file("{}" + std::string(length - 2, ' '))), Header{});
  }
}

TEST(Headers, AreSortedByOffsetAndTheLastOfANameCounts) {
  const Header header = parse_whole_file(raw_file(
      R"({"b":["F64",[7],[0,56]],"b":["U8",[1],[2,3]],"a":["U8",[2],[0,2]],"z":["U8",[0],[2,2]]})",
      "xyz"));
  ASSERT_EQ(header.tensors.size(), 3U);
  EXPECT_EQ(header.tensors[0].name + header.tensors[1].name + header.tensors[2].name, "azb");
}

TEST(Headers, AreRefusedWithTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {"", "is empty"},
      {"abc", "truncated"},
      {raw_file("{}       ").substr(0, 12), "its header needs 17 bytes, and the file has 12"},
      {"\x01\xe1\xf5\x05\0\0\0\0{}"s, "100000001 bytes, is past the limit"},
      {"\xff\xff\xff\xff\xff\xff\xff\xff{}"s, "past the limit"},
      {"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"},
      {"\n<!DOCTYPE html><html>", "HTML"},
      {"Invalid username or password.", "starts with 'Invalid username"},
      {R"({"error":"Entry not found"})", "Entry not found"},
      {"PK\x03\x04\0\0\x08\x08\0\0archive/data.pkl"s, "convert it"},
      {"\x80\x02\x8a\x0al\xfc\x9c"
       "F\xf9 j\xa8P\x19."s,
       "pickle"},
      {"\x80\x04\x95\x10\0\0\0\0\0\0\0}\x94."s, "pickle"},
      {"GGUF\x03\0\0\0\0\0\0\0"s, "GGUF"},
      {raw_file(""), "not valid JSON"},
      {raw_file("[]"), "not a JSON object"},
      {raw_file("{} x"), "not valid JSON"},
      {raw_file("{}\0x"s), "a NUL"},
      {raw_file("{\"\xff\":1}"), "not valid JSON"},
      {raw_file(R"({"__metadata__":{"a":1}})"), "not a string"},
      {raw_file(R"({"t":5})"), "'t' is not a JSON object"},
      {one_tensor("\"x\":" + std::string(100'000, '['), 0), "nested deeper than the limit of 128"},
      {one_tensor(R"("dtype":"U8","shape":[1])", 1), "has no data_offsets"},
      {one_tensor(R"("dtype":"U8","dtype":"U8")", 1), "twice"},
      {one_tensor(R"("dtype":"F128")", 1), "unknown dtype 'F128'"},
      {one_tensor(R"("shape":[-1])", 1), "negative"},
      {one_tensor(R"("shape":[1.0])", 1), "no integer"},
      {one_tensor(R"("data_offsets":[0,18446744073709551616])", 1), "overflows"},
      {one_tensor(R"("dtype":"U8","shape":[1],"data_offsets":[0,1,1])", 1), "exactly two"},
      {one_tensor(R"("dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0])", 0),
       "overflows"},
      {one_tensor(R"("dtype":"F4","shape":[3],"data_offsets":[0,2])", 2), "whole bytes"},
      {one_tensor(R"("dtype":"U8","shape":[1],"data_offsets":[1,0])", 1), "reversed"},
      {one_tensor(R"("dtype":"F32","shape":[2],"data_offsets":[0,4])", 4), "needs 8 bytes"},
      {one_tensor(R"("dtype":"U8","shape":[1],"data_offsets":[1,2])", 2), "gap of 1 byte"},
      {one_tensor(R"("dtype":"U8","shape":[9],"data_offsets":[0,9])", 5),
       "describes 9 bytes of data, and it has 5"},
      {one_tensor(R"("dtype":"U8","shape":[1],"data_offsets":[0,1])", 3), "2 extra bytes"},
      {raw_file(R"({"a":["U8",[2],[0,2]],"b":["U8",[2],[1,3]]})", "xyz"), "'a' and 'b' overlap"},
  };
  for (const auto& [file, cause] : cases)
    EXPECT_THAT(refusal_of(file), AllOf(HasSubstr("'f'"), HasSubstr(cause)));
}

}  // namespace vramp::test
