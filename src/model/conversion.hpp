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

/// As lay_out() and read_ranges() together, for a checkpoint whose reading has a type. Returns the
/// manifest.
Manifest read_converted(const OpenCheckpoint& checkpoint, std::byte* base, Device& device,
                        const LoadOptions& options);

}  // namespace vramp::detail
