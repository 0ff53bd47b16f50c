#include "format/safetensors.hpp"

#include <fmt/ranges.h>

#include <algorithm>
#include <tuple>

#include "base/sizes.hpp"
#include "base/text.hpp"
#include "format/foreign_files.hpp"
#include "format/header_entries.hpp"
#include "format/json_events.hpp"
#include "format/namesakes.hpp"

namespace vramp::detail {
namespace {

constexpr std::string_view kDownloadAgain = "Download or copy it again.";

/// As in the reference library, the last entry of a name counts.
void drop_repeated_names(std::vector<HeaderEntry>& tensors) {
  const auto last = last_namesakes(tensors);
  std::size_t kept = 0;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    if (last[i] != i) continue;
    if (kept != i) tensors[kept] = std::move(tensors[i]);
    ++kept;
  }
  tensors.resize(kept);
}

void check_size(const HeaderEntry& tensor, const std::string& file) {
  const auto damaged = [&](std::string_view problem) {
    return invalid_file(file, text("is damaged: tensor {} ({} {}) {}", quote(tensor.name),
                                   to_string(tensor.dtype), shape_text(tensor.shape), problem));
  };
  if (tensor.end < tensor.begin) {
    throw damaged(text("has reversed offsets, {} to {}", tensor.begin, tensor.end));
  }
  const auto bytes = tensor_bytes(tensor.dtype, tensor.shape);
  if (!bytes) {
    throw damaged(tensor_bytes(DType::u8, tensor.shape) && bits_per_element(tensor.dtype) < 8
                      ? "does not come to whole bytes"
                      : "has a size that overflows");
  }
  if (*bytes != tensor.end - tensor.begin) {
    throw damaged(
        text("needs {} bytes, and its offsets span {}", *bytes, tensor.end - tensor.begin));
  }
}

void check_tiling(const std::vector<HeaderEntry>& tensors, std::uint64_t data_bytes,
                  const std::string& file) {
  std::uint64_t end = 0;
  for (std::size_t i = 0; i < tensors.size(); end = tensors[i++].end) {
    const HeaderEntry& tensor = tensors[i];
    if (tensor.begin < end) {
      throw invalid_file(file, text("is damaged: the offsets of tensors {} and {} overlap",
                                    quote(tensors[i - 1].name), quote(tensor.name)));
    }
    check_size(tensor, file);
    if (tensor.begin > end) {
      throw invalid_file(file, text("is damaged: its offsets leave a gap of {} before tensor {}",
                                    count_of(tensor.begin - end, "byte"), quote(tensor.name)));
    }
  }
  if (end > data_bytes) {
    throw invalid_file(
        file,
        text("is truncated: its header describes {} bytes of data, and it has {}", end, data_bytes),
        kDownloadAgain);
  }
  if (end < data_bytes) {
    throw invalid_file(file,
                       text("is damaged: it has {} after its last tensor",
                            count_of(data_bytes - end, "extra byte")),
                       kDownloadAgain);
  }
}

}  // namespace

std::uint64_t header_length(std::string_view start, std::uint64_t file_bytes,
                            const std::string& file) {
  std::uint64_t length = 0;
  for (std::size_t i = std::min<std::size_t>(start.size(), kLengthBytes); i-- > 0;) {
    length = (length << 8U) | static_cast<unsigned char>(start[i]);
  }
  const bool has_length = start.size() >= kLengthBytes && file_bytes >= kLengthBytes;
  const bool fits = has_length && length <= kHeaderLimit && length <= file_bytes - kLengthBytes;
  const auto first = start.find_first_not_of(" \t\r\n", kLengthBytes);
  const bool looks_like_json = first < start.size() && start[first] == '{';
  // Any bytes can be a length, so other formats are suspected only where no header follows.
  if (!looks_like_json) refuse_foreign_file(start, file);
  if (fits) return length;

  if (!has_length) {
    throw invalid_file(file,
                       start.empty()
                           ? "is empty"
                           : text("is truncated: it has only {}", count_of(start.size(), "byte")),
                       kDownloadAgain);
  }
  if (length > kHeaderLimit) {
    throw invalid_file(file,
                       text("is not a valid safetensors file: its header size, {} bytes, is past "
                            "the limit of {}",
                            length, kHeaderLimit));
  }
  throw invalid_file(file,
                     text("is truncated: its header needs {} bytes, and the file has {}",
                          length + kLengthBytes, file_bytes),
                     kDownloadAgain);
}

Header parse_header(std::string_view json, std::uint64_t data_bytes, const std::string& file) {
  Header header = read_header_entries(json, file);
  drop_repeated_names(header.tensors);
  const auto by_offset = [](const HeaderEntry& left, const HeaderEntry& right) {
    return std::tie(left.begin, left.end) < std::tie(right.begin, right.end);
  };
  if (!std::is_sorted(header.tensors.begin(), header.tensors.end(), by_offset)) {
    std::stable_sort(header.tensors.begin(), header.tensors.end(), by_offset);
  }
  check_tiling(header.tensors, data_bytes, file);
  return header;
}

std::string encode_header(const Header& header) {
  std::string json;
  for (const auto& [key, value] : header.metadata) {
    json += text("{}{}:{}", json.empty() ? R"("__metadata__":{)" : ",", json_string(key),
                 json_string(value));
  }
  if (!json.empty()) json += '}';
  for (const HeaderEntry& tensor : header.tensors) {
    json += text(R"({}{}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})",
                 json.empty() ? "" : ",", json_string(tensor.name), to_string(tensor.dtype),
                 fmt::join(tensor.shape, ","), tensor.begin, tensor.end);
  }
  json = '{' + json + '}';
  json.resize(round_up(json.size(), 8), ' ');
  std::string length;
  for (std::size_t i = 0; i < kLengthBytes; ++i)
    length += static_cast<char>(json.size() >> (8 * i));
  return length + json;
}

std::optional<std::uint64_t> tensor_bytes(DType dtype, std::span<const std::int64_t> shape) {
  if (std::find(shape.begin(), shape.end(), 0) != shape.end()) return 0;
  std::uint64_t bits = bits_per_element(dtype);
  for (const std::int64_t extent : shape) {
    if (__builtin_mul_overflow(bits, extent, &bits)) return std::nullopt;
  }
  if (bits % 8 != 0) return std::nullopt;
  return bits / 8;
}

std::string shape_text(std::span<const std::int64_t> shape) {
  const auto shown = shape.first(std::min<std::size_t>(shape.size(), 16));
  return text("[{}{}]", fmt::join(shown, ", "), shown.size() < shape.size() ? ", ..." : "");
}

}  // namespace vramp::detail
