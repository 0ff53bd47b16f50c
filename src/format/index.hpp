#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

// The JSON files of a model folder. They may be UTF-8, with or without a BOM, or UTF-16 with one.
// Pure; `file` only names the file in errors, which are all Error (invalid_file).

namespace vramp::detail {

inline constexpr std::uint64_t kIndexLimit = 256'000'000;

/// Tensor name to shard, a normal relative path that stays inside the index's folder.
using WeightMap = std::unordered_map<std::string, std::string>;

/// The weight_map of a *.safetensors.index.json.
WeightMap parse_index(std::string_view bytes, const std::string& file);

/// Decides which of the tensors in the shards are loaded. One that the index lists comes from the
/// shard that it names. One that it does not list is loaded too, as transformers does.
class ShardIndex {
 public:
  ShardIndex(std::string_view bytes, std::string file);

  /// In the order of their names.
  [[nodiscard]] std::vector<std::string> shards() const;

  /// Call it once for each tensor in the shard's header.
  bool takes(const std::string& shard, const std::string& tensor);

  /// Throws unless the shard, which is at `path`, had every tensor that is listed in it.
  void require_complete(const std::string& shard, const std::string& path) const;

 private:
  std::string file_;
  WeightMap weights_;
  std::map<std::string, std::set<std::string>> unseen_by_shard_;
};

/// The components that a diffusers model_index.json lists.
std::set<std::string> parse_components(std::string_view bytes, const std::string& file);

/// The file that a transformers config.json names as its weights; empty if it names none.
std::string parse_named_weights(std::string_view bytes, const std::string& file);

}  // namespace vramp::detail
