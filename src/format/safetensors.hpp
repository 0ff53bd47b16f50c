#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "vramp/dtype.hpp"

// A safetensors file is an 8-byte little-endian length, a JSON header of that length, and the data,
// which the tensors tile exactly. Everything here is pure; `file` only names the file in errors,
// which are all Error (invalid_file).

namespace vramp::detail {

inline constexpr std::uint64_t kLengthBytes = 8;
inline constexpr std::uint64_t kHeaderLimit = 100'000'000;

/// How much of a file's start header_length() wants, to tell what else it may be.
inline constexpr std::size_t kSniffBytes = 512;

struct HeaderEntry {
  std::string name;
  DType dtype = DType::u8;
  std::vector<std::int64_t> shape;
  std::uint64_t begin = 0;  ///< From the start of the data.
  std::uint64_t end = 0;

  bool operator==(const HeaderEntry&) const = default;
};

struct Header {
  std::vector<HeaderEntry> tensors;  ///< By offset. Names are unique.
  std::map<std::string, std::string> metadata;

  bool operator==(const Header&) const = default;
};

/// The length of the header of a file of `file_bytes` that begins with `start`. If it is no
/// safetensors file, the error says what it is instead.
std::uint64_t header_length(std::string_view start, std::uint64_t file_bytes,
                            const std::string& file);

/// Accepts what the reference library does. `data_bytes` is what follows the header in the file.
Header parse_header(std::string_view json, std::uint64_t data_bytes, const std::string& file);

/// All that comes before the data, padded to 8 bytes as the reference library does.
std::string encode_header(const Header& header);

/// Nothing if the size overflows, or does not come to whole bytes.
std::optional<std::uint64_t> tensor_bytes(DType dtype, std::span<const std::int64_t> shape);

/// "[4096, 128]".
std::string shape_text(std::span<const std::int64_t> shape);

}  // namespace vramp::detail
