#include "bench/random_contents.hpp"

#include <cstring>

#include "base/text.hpp"
#include "bench/tools.hpp"
#include "transfer/pipeline.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

class RandomContents final : public HostBytes {
 public:
  void get(std::uint64_t offset, std::span<std::byte> target) override {
    for (std::size_t at = 0; at < target.size(); at += kPartBytes)
      fill_random(target.subspan(at, kPartBytes), (offset + at) / kPartBytes);
  }

  void put(std::uint64_t offset, std::span<const std::byte> source) override {
    std::vector<std::byte> expected(kPartBytes);
    for (std::size_t at = 0; at < source.size(); at += kPartBytes) {
      get(offset + at, expected);
      if (std::memcmp(expected.data(), &source[at], kPartBytes) == 0) continue;
      throw Error(Errc::device_failure, "",
                  text("the bytes at offset {} have changed", offset + at));
    }
  }
};

void exchange_contents(Direction direction, Device& device,
                       std::span<const std::span<std::byte>> blocks, const Deadline& deadline) {
  std::vector<CopyRange> ranges;
  std::uint64_t offset = 0;
  for (const auto& block : blocks) {
    ranges.push_back({block, offset});
    offset += block.size();
  }
  RandomContents contents;
  Pipeline::of(device).copy(direction, contents, ranges, {.deadline = deadline});
}

}  // namespace

void write_random_contents(Device& device, std::span<const std::span<std::byte>> blocks,
                           const Deadline& deadline) {
  exchange_contents(Direction::upload, device, blocks, deadline);
}

void verify_random_contents(Device& device, std::span<const std::span<std::byte>> blocks,
                            const Deadline& deadline) {
  exchange_contents(Direction::download, device, blocks, deadline);
}

}  // namespace vramp::detail
