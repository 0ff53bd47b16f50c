#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "vramp/error.hpp"

// JSON as a stream of values, so that a header of 100 MB needs no tree.

namespace vramp::detail {

/// Where the reference library's parser stops too.
inline constexpr std::size_t kJsonDepthLimit = 128;

struct JsonValue {
  enum class Type { object, array, string, count, null, other };

  Type type = Type::other;
  std::size_t depth = 0;      ///< 0 for the document itself.
  std::string_view key{};     ///< Its name, if it is in an object.
  std::string_view string{};  ///< Valid UTF-8. Like `key`, it lasts only for the call.
  std::uint64_t count = 0;    ///< A whole number that is not negative; other numbers are `other`.
};

class JsonVisitor {
 public:
  JsonVisitor() = default;
  JsonVisitor(const JsonVisitor&) = delete;
  JsonVisitor& operator=(const JsonVisitor&) = delete;
  virtual ~JsonVisitor() = default;

  /// For an object or an array: whether to visit what is in it, and then close().
  virtual bool visit(const JsonValue& value) = 0;
  virtual void close(std::size_t /*depth*/) {}
};

/// Throws Error (invalid_file) about `file` for bad syntax or too much nesting. `part` is what to
/// call the text: "its header".
void walk_json(std::string_view json, JsonVisitor& visitor, const std::string& file,
               std::string_view part);

/// `raw` as a JSON string, quotes included.
std::string json_string(std::string_view raw);

/// "'`file`' `problem`".
Error invalid_file(const std::string& file, std::string_view problem, std::string_view advice = {});

}  // namespace vramp::detail
