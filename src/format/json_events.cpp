#include "format/json_events.hpp"

#include <nlohmann/json.hpp>

#include "base/text.hpp"

namespace vramp::detail {
namespace {

using Json = nlohmann::json;

class JsonWalker final : public Json::json_sax_t {
 public:
  JsonWalker(JsonVisitor& visitor, const std::string& file, std::string_view part)
      : visitor_(visitor), file_(file), part_(part) {}

  bool null() override { return scalar({.type = Type::null}); }
  bool boolean(bool /*value*/) override { return scalar({}); }
  bool number_integer(std::int64_t /*value*/) override { return scalar({}); }
  bool number_float(double /*value*/, const std::string& /*text*/) override { return scalar({}); }
  bool binary(Json::binary_t& /*value*/) override { return scalar({}); }
  bool number_unsigned(std::uint64_t value) override {
    return scalar({.type = Type::count, .count = value});
  }
  bool string(std::string& value) override {
    return scalar({.type = Type::string, .string = value});
  }

  bool key(std::string& name) override {
    key_ = name;
    return true;
  }

  bool start_object(std::size_t /*size*/) override { return open(Type::object); }
  bool start_array(std::size_t /*size*/) override { return open(Type::array); }
  bool end_object() override { return close(); }
  bool end_array() override { return close(); }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& error) override {
    // The parser's message ends by quoting the token, which can be as long as the file.
    std::string_view reason = error.what();
    reason = reason.substr(0, std::min<std::size_t>(reason.find("; last read"), 300));
    if (const auto dash = reason.find(" - "); dash != std::string_view::npos) {
      reason.remove_prefix(dash + 3);
    }
    throw invalid_file(
        file_, text("is damaged: {} is not valid JSON at byte {} ({})", part_, position, reason));
  }

 private:
  using Type = JsonValue::Type;

  bool offer(JsonValue value) {
    value.depth = depth_;
    value.key = key_;
    const bool wanted = depth_ == visited_depth_ && visitor_.visit(value);
    key_.clear();
    return wanted;
  }

  bool scalar(const JsonValue& value) {
    offer(value);
    return true;
  }

  bool open(Type type) {
    if (depth_ >= kJsonDepthLimit) {
      throw invalid_file(file_, text("is refused: {} is nested deeper than the limit of {} levels",
                                     part_, kJsonDepthLimit));
    }
    if (offer({.type = type})) ++visited_depth_;
    ++depth_;
    return true;
  }

  bool close() {
    if (depth_-- == visited_depth_) visitor_.close(--visited_depth_);
    return true;
  }

  JsonVisitor& visitor_;
  const std::string& file_;
  std::string_view part_;
  std::string key_;
  std::size_t depth_ = 0;
  std::size_t visited_depth_ = 0;  // Less than depth_ inside a container that was skipped.
};

}  // namespace

void walk_json(std::string_view json, JsonVisitor& visitor, const std::string& file,
               std::string_view part) {
  // The parser would take one for the end, and ignore the rest.
  if (const auto nul = json.find('\0'); nul != std::string_view::npos) {
    throw invalid_file(file,
                       text("is damaged: {} is not valid JSON at byte {} (a NUL)", part, nul + 1));
  }
  JsonWalker walker(visitor, file, part);
  Json::sax_parse(json.begin(), json.end(), &walker);
}

std::string json_string(std::string_view raw) {
  return Json(raw).dump(-1, ' ', false, Json::error_handler_t::replace);
}

Error invalid_file(const std::string& file, std::string_view problem, std::string_view advice) {
  return {Errc::invalid_file, file, text("{} {}", quote(file), problem), advice};
}

}  // namespace vramp::detail
