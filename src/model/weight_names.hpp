#pragma once

#include <cstddef>
#include <optional>
#include <string>

namespace vramp::detail {

/// What a file's name says about it, as in "model.fp16-00001-of-00002.safetensors" and
/// "model.safetensors.index.fp16.json".
struct WeightName {
  std::string file;
  bool is_index = false;
  std::string family;   ///< "model".
  std::string variant;  ///< "fp16"; empty for the plain weights.
  std::size_t shard = 0;
  std::size_t shards = 0;  ///< 0 if it is not named as a shard.

  /// Nothing for a hidden file, and for one that is neither safetensors nor an index of them.
  static std::optional<WeightName> parse(const std::string& file);
};

bool has_pickle_extension(const std::string& file);

}  // namespace vramp::detail
