#include "bench/synthetic_model.hpp"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "base/descriptor.hpp"
#include "base/sizes.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "bench/tools.hpp"
#include "format/json_events.hpp"
#include "format/safetensors.hpp"

namespace vramp::detail {
namespace {

void append_tensor(Header& header, std::string name, std::vector<std::int64_t> shape) {
  const std::uint64_t begin = header.tensors.empty() ? 0 : header.tensors.back().end;
  const std::uint64_t end = begin + tensor_bytes(DType::bf16, shape).value_or(0);
  header.tensors.push_back({std::move(name), DType::bf16, std::move(shape), begin, end});
}

Descriptor create_new(const std::filesystem::path& path) {
  return Descriptor::open(path, O_WRONLY | O_CREAT | O_EXCL, 0666);
}

void write_random_file(const std::filesystem::path& path, const Header& header, std::uint64_t seed,
                       const Deadline& deadline) {
  const Descriptor file = create_new(path);
  write_all(file.get(), bytes_of(encode_header(header)), path);
  std::vector<std::byte> buffer(8 * kMiB);
  for (std::uint64_t left = header.tensors.back().end; left > 0;) {
    deadline.check("the model to be written");
    const auto block = std::span(buffer).first(std::min(left, buffer.size()));
    fill_random(block, seed++);
    write_all(file.get(), block, path);
    left -= block.size();
  }
  if (fsync(file.get()) != 0) throw system_error(errno, "write to", path.native());
}

std::vector<Header> llama_shards(std::uint64_t bytes) {
  const double scale = std::sqrt(static_cast<double>(bytes) / static_cast<double>(kLlamaBytes));
  const auto scaled = [&](double width) {
    return 8 * std::max(1L, std::lround(width * scale / 8));
  };
  const auto hidden = scaled(4096);
  const auto keys = scaled(1024);
  const auto inner = scaled(14336);
  const auto vocabulary = scaled(128256);

  std::vector<Header> shards(4, Header{{}, {{"format", "pt"}}});
  append_tensor(shards.front(), "model.embed_tokens.weight", {vocabulary, hidden});
  for (std::size_t layer = 0; layer < 32; ++layer) {
    const auto add = [&](std::string_view part, std::vector<std::int64_t> shape) {
      append_tensor(shards[layer / 8], text("model.layers.{}.{}.weight", layer, part),
                    std::move(shape));
    };
    add("input_layernorm", {hidden});
    add("mlp.down_proj", {hidden, inner});
    add("mlp.gate_proj", {inner, hidden});
    add("mlp.up_proj", {inner, hidden});
    add("post_attention_layernorm", {hidden});
    add("self_attn.k_proj", {keys, hidden});
    add("self_attn.o_proj", {hidden, hidden});
    add("self_attn.q_proj", {hidden, hidden});
    add("self_attn.v_proj", {keys, hidden});
  }
  append_tensor(shards.back(), "model.norm.weight", {hidden});
  append_tensor(shards.back(), "lm_head.weight", {vocabulary, hidden});
  return shards;
}

}  // namespace

void write_llama_shaped(const std::filesystem::path& folder, std::uint64_t bytes,
                        const Deadline& deadline) {
  const auto shards = llama_shards(bytes);
  const auto shard_name = [&](std::size_t shard) {
    return text("model-{:05}-of-{:05}.safetensors", shard + 1, shards.size());
  };
  std::string weight_map;
  for (std::size_t shard = 0; shard < shards.size(); ++shard) {
    for (const HeaderEntry& tensor : shards[shard].tensors) {
      weight_map += text("{}\n{}: {}", weight_map.empty() ? "" : ",", json_string(tensor.name),
                         json_string(shard_name(shard)));
    }
  }
  const auto index = folder / "model.safetensors.index.json";
  write_all(create_new(index).get(),
            bytes_of(text("{{\"metadata\": {{}}, \"weight_map\": {{{}\n}}}}\n", weight_map)),
            index);
  for_each_in_parallel(
      shards.size(), shards.size(), [&](std::size_t shard, std::size_t /*thread*/) {
        write_random_file(folder / shard_name(shard), shards[shard], shard << 24U, deadline);
      });
}

void write_tiny_tensors(const std::filesystem::path& file, std::size_t count,
                        const Deadline& deadline) {
  Header header;
  for (std::size_t i = 0; i < count; ++i) {
    append_tensor(header, text("model.experts.{:06}.weight_scale", i),
                  {static_cast<std::int64_t>(1 + (i * 37 % 512))});
  }
  write_random_file(file, header, count, deadline);
}

}  // namespace vramp::detail
