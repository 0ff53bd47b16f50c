#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace vramp {

/// The element types of safetensors, all little-endian. New ones are added at the end.
enum class DType : std::uint8_t {
  boolean,
  u8,
  i8,
  u16,
  i16,
  u32,
  i32,
  u64,
  i64,
  f16,
  bf16,
  f32,
  f64,
  c64,
  f8_e5m2,
  f8_e4m3,
  f8_e8m0,
  f8_e5m2fnuz,
  f8_e4m3fnuz,
  f6_e2m3,
  f6_e3m2,
  f4,
};

/// As files spell it: "BF16".
std::string_view to_string(DType dtype) noexcept;
std::optional<DType> parse_dtype(std::string_view name) noexcept;

/// Elements of fewer than 8 bits are packed.
unsigned bits_per_element(DType dtype) noexcept;

}  // namespace vramp
