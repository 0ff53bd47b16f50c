#include "format/index.hpp"

#include <filesystem>

#include "base/text.hpp"
#include "base/text_file.hpp"
#include "format/foreign_files.hpp"
#include "format/json_events.hpp"
#include "format/safetensors.hpp"

namespace vramp::detail {
namespace {

/// Python writes NaN, Infinity and -Infinity into JSON, and reads them back. No caller needs their
/// values, so each becomes a zero of the same length, which keeps the positions in errors right.
void zero_non_finite_numbers(std::string& json) {
  bool in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    if (json[at] == '"') in_string = !in_string;
    if (in_string) {
      if (json[at] == '\\') ++at;
      continue;
    }
    for (const std::string_view word : {"NaN", "Infinity"}) {
      if (json[at] == word.front() && json.compare(at, word.size(), word) == 0)
        json.replace(at, word.size(), text("{:<{}}", "0.0", word.size()));
    }
  }
}

void walk_json_file(std::string_view contents, JsonVisitor& visitor, const std::string& file) {
  std::string bytes = decode_text(std::string(contents), file);
  const auto first = bytes.find_first_not_of(" \t\r\n");
  if (first == std::string_view::npos) throw invalid_file(file, "is empty");
  if (bytes[first] != '{') {
    refuse_foreign_file(bytes.substr(0, kSniffBytes), file);
    throw invalid_file(file, "is damaged: it is not a JSON object");
  }
  zero_non_finite_numbers(bytes);
  walk_json(bytes, visitor, file, "it");
}

class IndexVisitor final : public JsonVisitor {
 public:
  explicit IndexVisitor(const std::string& file) : file_(file) {}

  bool visit(const JsonValue& value) override {
    if (value.depth == 0) return true;
    if (value.depth == 1) {
      const bool is_map = value.key == "weight_map" && value.type == JsonValue::Type::object;
      found_ = found_ || is_map;
      return is_map;
    }
    const std::string& shard = normal_shard(value);
    const auto [entry, added] = weights_.emplace(value.key, shard);
    if (!added && entry->second != shard) {
      throw invalid_file(file_, text("is ambiguous: it lists tensor {} in both {} and {}",
                                     quote(value.key), quote(entry->second), quote(shard)));
    }
    return false;
  }

  WeightMap take() {
    if (!weights_.empty()) return std::move(weights_);
    if (found_) throw invalid_file(file_, "is damaged: its weight_map is empty");
    throw invalid_file(file_, "is not a safetensors index: it has no weight_map object",
                       "Name a *.safetensors file, a *.safetensors.index.json, or their folder.");
  }

 private:
  const std::string& normal_shard(const JsonValue& value) {
    if (value.type != JsonValue::Type::string || value.string.empty()) {
      throw invalid_file(file_,
                         text("is damaged: it gives tensor {} no file name", quote(value.key)));
    }
    if (value.string == last_written_) return last_normal_;
    const auto shard = std::filesystem::path(value.string).lexically_normal();
    if (shard.is_absolute() || *shard.begin() == "..") {
      throw invalid_file(file_, text("is refused: it puts tensor {} in {}, outside its own folder",
                                     quote(value.key), quote(value.string)));
    }
    last_written_ = value.string;
    return last_normal_ = shard;
  }

  const std::string& file_;
  WeightMap weights_;
  bool found_ = false;
  std::string last_written_;
  std::string last_normal_;
};

/// A component is a key whose value is [library, class]; the other keys are settings.
class ComponentVisitor final : public JsonVisitor {
 public:
  bool visit(const JsonValue& value) override {
    if (value.depth == 1) key_ = value.key;
    if (value.depth == 2 && value.type == JsonValue::Type::string) components_.insert(key_);
    return value.depth == 0 || (value.depth == 1 && value.type == JsonValue::Type::array);
  }

  std::set<std::string> take() { return std::move(components_); }

 private:
  std::string key_;
  std::set<std::string> components_;
};

class NamedWeightsVisitor final : public JsonVisitor {
 public:
  bool visit(const JsonValue& value) override {
    if (value.key == "transformers_weights") name_ = value.string;
    return value.depth == 0;
  }

  std::string take() { return std::move(name_); }

 private:
  std::string name_;
};

}  // namespace

WeightMap parse_index(std::string_view bytes, const std::string& file) {
  IndexVisitor visitor(file);
  walk_json_file(bytes, visitor, file);
  return visitor.take();
}

ShardIndex::ShardIndex(std::string_view bytes, std::string file)
    : file_(std::move(file)), weights_(parse_index(bytes, file_)) {
  for (const auto& [tensor, shard] : weights_) unseen_by_shard_[shard].insert(tensor);
}

std::vector<std::string> ShardIndex::shards() const {
  std::vector<std::string> names;
  names.reserve(unseen_by_shard_.size());
  for (const auto& [shard, unseen] : unseen_by_shard_) names.push_back(shard);
  return names;
}

bool ShardIndex::takes(const std::string& shard, const std::string& tensor) {
  return unseen_by_shard_.at(shard).erase(tensor) > 0 || !weights_.contains(tensor);
}

void ShardIndex::require_complete(const std::string& shard, const std::string& path) const {
  const std::set<std::string>& unseen = unseen_by_shard_.at(shard);
  if (unseen.empty()) return;
  throw invalid_file(
      path,
      text("lacks tensor {}, which the index {} lists in it", quote(*unseen.begin()), quote(file_)),
      "They may be from different versions of the model. Download both again.");
}

std::set<std::string> parse_components(std::string_view bytes, const std::string& file) {
  ComponentVisitor visitor;
  walk_json_file(bytes, visitor, file);
  return visitor.take();
}

std::string parse_named_weights(std::string_view bytes, const std::string& file) {
  NamedWeightsVisitor visitor;
  walk_json_file(bytes, visitor, file);
  return visitor.take();
}

}  // namespace vramp::detail
