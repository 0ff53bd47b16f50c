#include "model/weight_names.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <string_view>

namespace vramp::detail {
namespace {

bool strip_suffix(std::string_view& name, std::string_view suffix) {
  if (!name.ends_with(suffix)) return false;
  name.remove_suffix(suffix.size());
  return true;
}

bool strip_number(std::string_view& name, std::size_t& number) {
  const auto digits = name.substr(name.find_last_not_of("0123456789") + 1);
  name.remove_suffix(digits.size());
  return std::from_chars(digits.data(), digits.data() + digits.size(), number).ec == std::errc();
}

void strip_variant(std::string_view& name, WeightName& parsed) {
  // Only these: any other word after a dot may tell two different models apart.
  constexpr std::array<std::string_view, 6> kVariants{".fp16", ".bf16", ".fp32",
                                                      ".fp8",  ".ema",  ".non_ema"};
  for (const std::string_view variant : kVariants) {
    if (strip_suffix(name, variant)) parsed.variant = variant.substr(1);
  }
}

void strip_shard(std::string_view& name, WeightName& parsed) {
  std::string_view rest = name;
  std::size_t shard = 0;
  std::size_t shards = 0;
  if (strip_number(rest, shards) && strip_suffix(rest, "-of-") && strip_number(rest, shard)) {
    strip_suffix(rest, "-");
    name = rest;
    parsed.shard = shard;
    parsed.shards = shards;
  }
}

}  // namespace

std::optional<WeightName> WeightName::parse(const std::string& file) {
  if (file.starts_with('.')) return std::nullopt;  // Such as the "._" files that macOS leaves.
  WeightName parsed;
  parsed.file = file;
  std::string_view name = file;
  if (strip_suffix(name, ".json")) {
    strip_variant(name, parsed);
    parsed.is_index = strip_suffix(name, ".index");
    if (!parsed.is_index) return std::nullopt;
  }
  if (!strip_suffix(name, ".safetensors")) return std::nullopt;
  strip_variant(name, parsed);  // It comes before the shard's number or after, by the writer's age.
  strip_shard(name, parsed);
  strip_variant(name, parsed);
  parsed.family = name;
  return parsed;
}

bool always_has_weights(const std::string& component) {
  constexpr std::array<std::string_view, 6> kNetworks{
      "unet", "transformer", "vae", "text_encoder", "image_encoder", "controlnet"};
  return std::any_of(kNetworks.begin(), kNetworks.end(),
                     [&](std::string_view network) { return component.starts_with(network); });
}

bool has_pickle_extension(const std::string& file) {
  // The rest is what a trainer or a tokenizer saves beside the weights.
  if (file.ends_with(".bin")) return file.find("model") != std::string::npos;
  constexpr std::array<std::string_view, 4> kExtensions{".pt", ".pth", ".ckpt", ".pkl"};
  return std::any_of(kExtensions.begin(), kExtensions.end(),
                     [&](std::string_view extension) { return file.ends_with(extension); });
}

}  // namespace vramp::detail
