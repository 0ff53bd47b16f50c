#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>

// The JSON files of a model folder. They may be UTF-8, with or without a BOM, or UTF-16 with one.
// Pure; `file` only names the file in errors, which are all Error (invalid_file).

namespace vramp::detail {

inline constexpr std::uint64_t kIndexLimit = 256'000'000;

/// Tensor name to shard, a normal relative path that stays inside the index's folder.
using WeightMap = std::unordered_map<std::string, std::string>;

/// The weight_map of a *.safetensors.index.json.
WeightMap parse_index(std::string_view bytes, const std::string& file);

/// The components that a diffusers model_index.json lists.
std::set<std::string> parse_components(std::string_view bytes, const std::string& file);

/// The file that a transformers config.json names as its weights; empty if it names none.
std::string parse_named_weights(std::string_view bytes, const std::string& file);

}  // namespace vramp::detail
