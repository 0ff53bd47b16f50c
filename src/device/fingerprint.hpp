#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

#include "vramp/device.hpp"

namespace vramp::detail {

struct Fingerprint {
  std::uint64_t low = 0;
  std::uint64_t high = 0;
  std::uint64_t any_bit = 0;  ///< Exact: 0 only if all the bytes are.

  friend bool operator==(const Fingerprint&, const Fingerprint&) = default;
};

/// Of each chunk of a GPU's memory, by a kernel, in one pass. For a random `key`, different
/// contents agree with a chance of about 2^-128. Their one size is a multiple of 16 KiB. No other
/// work may write to them. Throws Error (device_failure), also if the driver cannot run the kernel.
std::vector<Fingerprint> fingerprint_chunks(Device& gpu,
                                            std::span<const std::span<std::byte>> chunks,
                                            std::uint64_t key);

/// The PTX that is shipped beside that kernel's machine code.
std::string_view kernel_ptx() noexcept;

}  // namespace vramp::detail
