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

  /// Whether it is where transformers or diffusers looks first.
  [[nodiscard]] bool is_conventional() const {
    return family == "model" || family == "diffusion_pytorch_model";
  }

  /// Whether it says nothing of which model it is.
  [[nodiscard]] bool is_generic() const {
    return is_conventional() || family == "adapter_model" || family == "consolidated";
  }

  /// Nothing for a hidden file, and for one that is neither safetensors nor an index of them.
  static std::optional<WeightName> parse(const std::string& file);
};

bool has_pickle_extension(const std::string& file);

/// Whether a pipeline's component of this name is a network, unlike a scheduler or a tokenizer.
bool always_has_weights(const std::string& component);

}  // namespace vramp::detail
