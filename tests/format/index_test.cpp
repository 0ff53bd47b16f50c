#include "format/invariants.hpp"
#include "support/support.hpp"

namespace vramp::test {

TEST(Indexes, MayBeSavedByAnyEditor) {
  const std::string plain =
      "{\r\n \"metadata\": {\"total_size\": 1.5e3},\r\n \"weight_map\": {\"a\": \"./x "
      "y\"}\r\n}\r\n";
  std::string little = "\xFF\xFE";
  std::string big = "\xFE\xFF";
  for (const char letter : plain) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& saved : {plain, "\xEF\xBB\xBF" + plain, little, big}) {
    EXPECT_EQ(parse_index(saved, "f"), (WeightMap{{"a", "x y"}}));
  }
}

TEST(Indexes, AreRefusedWithTheCause) {
  const std::vector<std::pair<std::string, std::string>> cases{
      {" \n", "is empty"},
      {"[]", "not a JSON object"},
      {R"({"weight_map": {}})", "weight_map is empty"},
      {"<html>Forbidden</html>", "HTML"},
      {"\xFF\xFE{", "UTF-16"},
      {R"({"weight_map": {"a": "x")", "not valid JSON"},
      {R"({"model_type": "llama"})", "no weight_map"},
      {R"({"weight_map": {"a": 1}})", "gives tensor 'a' no file name"},
      {R"({"weight_map": {"a": "x", "a": "y"}})", "both 'x' and 'y'"},
      {R"({"weight_map": {"a": "sub/../../x"}})", "outside"},
      {R"({"weight_map": {"a": "/x"}})", "outside"},
  };
  for (const auto& test : cases) {
    EXPECT_THAT(message_of(Errc::invalid_file, [&] { parse_index(test.first, "f"); }),
                HasSubstr(test.second));
    EXPECT_TRUE(parses_index_soundly(test.first));
  }
}

TEST(Indexes, OfAPipelineListItsComponents) {
  EXPECT_THAT(parse_components(
                  R"({"_class_name": "P", "unet": ["diffusers", "UNet"], "checker": [null, null],
                                   "vae": ["diffusers", "V"], "flag": true})",
                  "f"),
              ElementsAre("unet", "vae"));
}

}  // namespace vramp::test
