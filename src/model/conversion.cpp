#include "model/conversion.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <map>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "transfer/pipeline.hpp"

namespace vramp::detail {
namespace {

// Each type goes by way of the bits of a float, which holds all of their values. Rounding is to the
// nearest, and to the even one of two that are as near. The functions have no branches that the
// compiler could not turn into vector instructions.

constexpr std::uint32_t kFloatSign = 0x8000'0000;
constexpr std::uint32_t kFloatInfinity = 0x7F80'0000;
constexpr std::uint32_t kHalfBiasDifference = (127U - 15U) << 23U;
constexpr std::uint32_t kSmallestNormalHalf = kHalfBiasDifference + (1U << 23U);

struct Float32 {
  using Bits = std::uint32_t;
  static std::uint32_t widen(Bits bits) { return bits; }
  static Bits narrow(std::uint32_t bits) { return bits; }
};

struct BFloat16 {
  using Bits = std::uint16_t;
  static std::uint32_t widen(Bits bits) { return std::uint32_t{bits} << 16U; }
  static Bits narrow(std::uint32_t bits) {
    const std::uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
    return static_cast<Bits>((bits & ~kFloatSign) > kFloatInfinity ? 0x7FC0U : rounded);
  }
};

struct Float16 {
  using Bits = std::uint16_t;

  static std::uint32_t widen(Bits bits) {
    const std::uint32_t magnitude = bits & 0x7FFFU;
    const std::uint32_t normal = (magnitude << 13U) + kHalfBiasDifference;
    const auto subnormal =
        std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24F);
    const std::uint32_t finite = magnitude < 0x400U ? subnormal : normal;
    return ((bits & 0x8000U) << 16U) | (magnitude >= 0x7C00U ? normal | kFloatInfinity : finite);
  }

  static Bits narrow(std::uint32_t bits) {
    const std::uint32_t magnitude = bits & ~kFloatSign;
    const std::uint32_t normal =
        (magnitude - kHalfBiasDifference + 0xFFFU + ((magnitude >> 13U) & 1U)) >> 13U;
    // The last bit of a float near 0.5 is worth as much as that of a subnormal half.
    const std::uint32_t subnormal =
        std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) -
        std::bit_cast<std::uint32_t>(0.5F);
    const std::uint32_t number =
        magnitude < kSmallestNormalHalf ? subnormal : std::min(normal, 0x7C00U);
    return static_cast<Bits>(((bits >> 16U) & 0x8000U) |
                             (magnitude > kFloatInfinity ? 0x7E00U : number));
  }
};

template <class Use>
void with_float_type(DType dtype, Use use) {
  if (dtype == DType::f32) use(Float32());
  if (dtype == DType::f16) use(Float16());
  if (dtype == DType::bf16) use(BFloat16());
}

template <class From, class To>
void convert_all(const std::byte* source, std::byte* target, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    typename From::Bits given = 0;
    std::memcpy(&given, source + (i * sizeof given), sizeof given);
    const typename To::Bits made = To::narrow(From::widen(given));
    std::memcpy(target + (i * sizeof made), &made, sizeof made);
  }
}

/// The tensors that change, by the offsets in the region at which they begin.
class ConvertedBytes final : public HostBytes {
 public:
  ConvertedBytes(const OpenCheckpoint& checkpoint, DType to) : checkpoint_(checkpoint), to_(to) {}

  void add(std::uint64_t offset, const TensorInfo& stored) { tensors_[offset] = &stored; }

  void get(std::uint64_t offset, std::span<std::byte> target) override {
    std::array<std::byte, 64 * kKiB> buffer;  // NOLINT(*-member-init): it is filled before use.
    const std::size_t to_size = bits_per_element(to_) / 8;
    while (!target.empty()) {
      const auto& [start, tensor] = *std::prev(tensors_.upper_bound(offset));
      const std::size_t from_size = bits_per_element(tensor->dtype) / 8;
      const std::uint64_t first = (offset - start) / to_size;
      const std::size_t count =
          std::min({target.size() / to_size, (tensor->bytes / from_size) - first,
                    buffer.size() / from_size});
      const auto stored = std::span(buffer).first(count * from_size);
      checkpoint_.files[tensor->file]->read(stored, tensor->offset + (first * from_size));
      convert_elements(tensor->dtype, stored, to_, target.first(count * to_size));
      target = target.subspan(count * to_size);
      offset += count * to_size;
    }
  }

  void put(std::uint64_t /*offset*/, std::span<const std::byte> /*source*/) override {
    throw Error(Errc::invalid_argument, "conversion", "a model's files are only read");
  }

 private:
  const OpenCheckpoint& checkpoint_;
  DType to_;
  std::map<std::uint64_t, const TensorInfo*> tensors_;
};

}  // namespace

DType parse_conversion_type(std::string_view name) {
  const std::string word = lower_case(name);
  if (word == "bfloat16" || word == "bf16") return DType::bf16;
  if (word == "float16" || word == "f16" || word == "fp16") return DType::f16;
  if (word == "float32" || word == "f32" || word == "fp32") return DType::f32;
  throw Error(Errc::invalid_argument, std::string(name),
              text("weights cannot be converted to {}", quote(name)),
              "The types are bfloat16, float16 and float32.");
}

std::string name_of_conversion_type(DType dtype) {
  return text("{}float{}", dtype == DType::bf16 ? "b" : "", bits_per_element(dtype));
}

bool converts(DType from, DType to) noexcept {
  const auto is_float = [](DType one) {
    return one == DType::f32 || one == DType::f16 || one == DType::bf16;
  };
  return from != to && is_float(from) && is_float(to);
}

std::uint64_t converted_bytes(DType from, std::uint64_t bytes, DType to) noexcept {
  return bytes / (bits_per_element(from) / 8) * (bits_per_element(to) / 8);
}

void convert_elements(DType from, std::span<const std::byte> source, DType to,
                      std::span<std::byte> target) {
  with_float_type(from, [&]<class From>(From /*type*/) {
    with_float_type(to, [&]<class To>(To /*type*/) {
      convert_all<From, To>(source.data(), target.data(),
                            target.size() / sizeof(typename To::Bits));
    });
  });
}

Manifest read_converted(const OpenCheckpoint& checkpoint, std::byte* base, Device& device,
                        const LoadOptions& options) {
  Layout layout = lay_out(checkpoint, checkpoint.tensors_on_device(), base);
  if (!checkpoint.remote_files.empty()) {
    // A download converts the bytes as they arrive.
    for (std::size_t i = 0; i < layout.ranges.size(); ++i)
      layout.ranges[i].bytes = checkpoint.info.tensors[i].bytes;
    read_ranges(checkpoint, layout.ranges, device, options);
    return std::move(layout.manifest);
  }
  const DType to = parse_conversion_type(checkpoint.reading.dtype);
  ConvertedBytes converted(checkpoint, to);
  std::vector<CopyRange> uploads;
  std::vector<FileRange> unchanged;
  for (std::size_t i = 0; i < layout.manifest.size(); ++i) {
    const Placement& place = layout.manifest[i];
    const TensorInfo& stored = checkpoint.info.tensors[i];
    if (!converts(stored.dtype, to) || place.bytes == 0) {
      unchanged.push_back(layout.ranges[i]);
      continue;
    }
    converted.add(place.offset, stored);
    uploads.push_back({{base + place.offset, place.bytes}, place.offset});
  }
  Pipeline::of(device).copy(Direction::upload, converted, uploads,
                            {options.deadline, options.progress});
  // This comes last, since it checks that no file has changed.
  read_ranges(checkpoint, unchanged, device, {.deadline = options.deadline});
  return std::move(layout.manifest);
}

}  // namespace vramp::detail
