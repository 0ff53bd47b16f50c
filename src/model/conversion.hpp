#pragma once

#include <span>

#include "model/loader.hpp"

// Converts floating-point tensors on their way from a file to a device, with the rounding of
// PyTorch's Tensor.to().

namespace vramp::detail {

/// Takes "bfloat16", "bf16" and so on, in either case. Throws Error (invalid_argument) unless it is
/// one of the three types below.
DType parse_conversion_type(std::string_view name);
std::string name_of_conversion_type(DType dtype);

/// True for two different types among F32, F16 and BF16.
bool converts(DType from, DType to) noexcept;

/// The size, in the type `to`, of the elements that take `bytes` in the type `from`.
std::uint64_t converted_bytes(DType from, std::uint64_t bytes, DType to) noexcept;

/// `target` has as many elements as `source`.
void convert_elements(DType from, std::span<const std::byte> source, DType to,
                      std::span<std::byte> target);

/// As lay_out() and read_ranges() together, for a checkpoint whose reading has a type. Returns the
/// manifest.
Manifest read_converted(const OpenCheckpoint& checkpoint, std::byte* base, Device& device,
                        const LoadOptions& options);

}  // namespace vramp::detail
