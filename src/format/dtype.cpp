#include "vramp/dtype.hpp"

#include <array>

namespace vramp {
namespace {

struct DTypeFacts {
  std::string_view name;
  unsigned bits;
};

// In the order of the enum.
constexpr std::array<DTypeFacts, 22> kDTypes{{
    {"BOOL", 8},    {"U8", 8},      {"I8", 8},          {"U16", 16},        {"I16", 16},
    {"U32", 32},    {"I32", 32},    {"U64", 64},        {"I64", 64},        {"F16", 16},
    {"BF16", 16},   {"F32", 32},    {"F64", 64},        {"C64", 64},        {"F8_E5M2", 8},
    {"F8_E4M3", 8}, {"F8_E8M0", 8}, {"F8_E5M2FNUZ", 8}, {"F8_E4M3FNUZ", 8}, {"F6_E2M3", 6},
    {"F6_E3M2", 6}, {"F4", 4},
}};
static_assert(kDTypes.size() == static_cast<std::size_t>(DType::f4) + 1);

DTypeFacts facts_of(DType dtype) {
  const auto index = static_cast<std::size_t>(dtype);
  return index < kDTypes.size() ? kDTypes[index] : DTypeFacts{"unknown", 0};
}

}  // namespace

std::string_view to_string(DType dtype) noexcept { return facts_of(dtype).name; }
unsigned bits_per_element(DType dtype) noexcept { return facts_of(dtype).bits; }

std::optional<DType> parse_dtype(std::string_view name) noexcept {
  for (std::size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace vramp
