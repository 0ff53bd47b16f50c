#include "transfer/host_bytes.hpp"

#include <cstring>

namespace vramp::detail {

void PlainBytes::get(std::uint64_t offset, std::span<std::byte> target) {
  std::memcpy(target.data(), &memory_[offset], target.size());
}

void PlainBytes::put(std::uint64_t offset, std::span<const std::byte> source) {
  std::memcpy(&memory_[offset], source.data(), source.size());
}

}  // namespace vramp::detail
