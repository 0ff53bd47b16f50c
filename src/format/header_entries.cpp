#include "format/header_entries.hpp"

#include <algorithm>
#include <array>
#include <limits>

#include "base/text.hpp"
#include "format/json_events.hpp"

namespace vramp::detail {
namespace {

/// Depth 1 is a tensor or the metadata, 2 their fields, 3 the numbers in a field.
class HeaderVisitor final : public JsonVisitor {
 public:
  HeaderVisitor(const std::string& file, std::size_t json_bytes) : file_(file) {
    header_.tensors.reserve(json_bytes / 80);  // Few entries are shorter, so the list seldom moves.
  }

  bool visit(const JsonValue& value) override {
    if (value.depth == 0) {
      if (value.type != Type::object) throw damaged("its header is not a JSON object");
      return true;
    }
    if (value.depth == 1) return begin_entry(value);
    if (in_metadata_) return add_metadata(value);
    return value.depth == 2 ? begin_field(value) : add_number(value);
  }

  void close(std::size_t depth) override {
    if (depth != 1 || in_metadata_) return;
    for (std::size_t field = 0; field < kFields.size(); ++field) {
      if (!seen_[field]) throw damaged_tensor(text("has no {}", kFields[field]));
    }
    if (offsets_.size() != 2) throw damaged_tensor("needs exactly two data_offsets");
    entry().begin = offsets_[0];
    entry().end = offsets_[1];
  }

  Header take() { return std::move(header_); }

 private:
  using Type = JsonValue::Type;
  static constexpr std::array<std::string_view, 3> kFields{"dtype", "shape", "data_offsets"};
  static constexpr std::size_t kDTypeField = 0;
  static constexpr std::size_t kShapeField = 1;

  bool begin_entry(const JsonValue& value) {
    in_metadata_ = value.key == "__metadata__";
    if (in_metadata_) {
      if (value.type == Type::object || value.type == Type::null) return true;
      throw damaged("its __metadata__ is not a JSON object");
    }
    header_.tensors.emplace_back().name = value.key;
    seen_ = {};
    offsets_.clear();
    // The reference library also takes the three fields as an array, in order.
    positional_ = value.type == Type::array;
    position_ = 0;
    if (value.type != Type::object && !positional_) throw damaged_tensor("is not a JSON object");
    return true;
  }

  bool add_metadata(const JsonValue& value) {
    if (value.type != Type::string) {
      throw damaged(text("the value of {} in its __metadata__ is not a string", quote(value.key)));
    }
    header_.metadata[std::string(value.key)] = value.string;
    return false;
  }

  bool begin_field(const JsonValue& value) {
    field_ = positional_
                 ? position_++
                 : static_cast<std::size_t>(std::find(kFields.begin(), kFields.end(), value.key) -
                                            kFields.begin());
    if (field_ >= kFields.size()) return false;
    if (seen_[field_]) throw damaged_tensor(text("gives its {} twice", kFields[field_]));
    seen_[field_] = true;
    if (field_ != kDTypeField) {
      if (value.type == Type::array) return true;
      throw damaged_tensor(text("has a {} that is not an array", kFields[field_]));
    }
    if (value.type != Type::string) throw damaged_tensor("has a dtype that is not a string");
    const auto dtype = parse_dtype(value.string);
    if (!dtype) throw damaged_tensor(text("has the unknown dtype {}", quote(value.string)));
    entry().dtype = *dtype;
    return false;
  }

  bool add_number(const JsonValue& value) {
    if (value.type != Type::count || value.count > std::numeric_limits<std::int64_t>::max()) {
      throw damaged_tensor(text(
          "has a value in its {} that is negative, overflows or is no integer", kFields[field_]));
    }
    if (field_ == kShapeField) {
      entry().shape.push_back(static_cast<std::int64_t>(value.count));
    } else {
      offsets_.push_back(value.count);
    }
    return false;
  }

  HeaderEntry& entry() { return header_.tensors.back(); }

  [[nodiscard]] Error damaged(std::string_view problem) const {
    return invalid_file(file_, text("is damaged: {}", problem));
  }

  Error damaged_tensor(std::string_view problem) {
    return damaged(text("tensor {} {}", quote(entry().name), problem));
  }

  const std::string& file_;
  Header header_;
  bool in_metadata_ = false;
  bool positional_ = false;
  std::size_t position_ = 0;
  std::size_t field_ = 0;
  std::array<bool, kFields.size()> seen_{};
  std::vector<std::uint64_t> offsets_;
};

}  // namespace

Header read_header_entries(std::string_view json, const std::string& file) {
  HeaderVisitor visitor(file, json.size());
  walk_json(json, visitor, file, "its header");
  return visitor.take();
}

}  // namespace vramp::detail
