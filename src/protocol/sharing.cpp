#include "vramp/sharing.hpp"

#include <algorithm>
#include <array>

#include "base/text.hpp"
#include "format/safetensors.hpp"
#include "protocol/traits.hpp"
#include "vramp/error.hpp"

namespace vramp {

std::string to_string(const ArrayType& type) {
  return detail::text("{} {}", type.dtype <= DType::f4 ? to_string(type.dtype) : "unknown",
                      detail::shape_text(type.shape));
}

namespace detail {

std::string_view to_string(Kind kind) noexcept {
  constexpr std::array kNames{"bundle", "buffer", "event", "channel", "barrier"};
  return kind <= Kind::barrier ? kNames[static_cast<std::size_t>(kind)] : "unknown";
}

std::string summary_of(const Traits& traits) {
  if (traits.kind == Kind::barrier) return text("for {}", traits.count);
  if (traits.kind == Kind::buffer) {
    return text("{}{}{}", to_string(traits.type), traits.read_only ? ", read-only" : "",
                traits.legacy.handle.empty() ? "" : ", published");
  }
  if (traits.kind != Kind::channel) return {};
  return text("{} of {} x {}{}", traits.mode == ChannelMode::queue ? "queue" : "latest",
              traits.count, to_string(traits.type),
              traits.stream_ordered ? ", stream-ordered" : "");
}

std::size_t bytes_of_array(const ArrayType& type) {
  constexpr std::size_t kMostDimensions = 64;
  constexpr std::uint64_t kMostBytes = std::uint64_t{1} << 48U;
  if (type.dtype <= DType::f4 && type.shape.size() <= kMostDimensions &&
      std::ranges::all_of(type.shape, [](std::int64_t extent) { return extent >= 0; })) {
    if (const auto bytes = tensor_bytes(type.dtype, type.shape); bytes && *bytes <= kMostBytes)
      return *bytes;
  }
  throw Error(Errc::invalid_argument, to_string(type),
              text("there can be no array {}", to_string(type)),
              "It has up to 64 extents, none negative, and comes to whole bytes.");
}

}  // namespace detail
}  // namespace vramp
