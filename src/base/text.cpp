#include "base/text.hpp"

#include <xxhash.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <optional>

namespace vramp::detail {
namespace {

struct CodePoint {
  char32_t value;
  std::size_t length;
};

std::optional<CodePoint> first_code_point(std::string_view raw) {
  const auto lead = static_cast<unsigned char>(raw.front());
  if (lead < 0x80) return CodePoint{lead, 1};
  if (lead < 0xC2 || lead > 0xF4) return std::nullopt;
  const std::size_t length = 2U + (lead >= 0xE0 ? 1U : 0U) + (lead >= 0xF0 ? 1U : 0U);
  if (raw.size() < length) return std::nullopt;
  char32_t value = lead & (0x7FU >> length);
  for (const char next : raw.substr(1, length - 1)) {
    const auto byte = static_cast<unsigned char>(next);
    if ((byte & 0xC0U) != 0x80) return std::nullopt;
    value = (value << 6U) | (byte & 0x3FU);
  }
  constexpr std::array<char32_t, 5> kLeastOfLength{0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = value >= 0xD800 && value <= 0xDFFF;
  if (value < kLeastOfLength[length] || value > 0x10FFFF || surrogate) return std::nullopt;
  return CodePoint{value, length};
}

bool steers_terminal(char32_t point) {
  return point < 0x20 || (point >= 0x7F && point <= 0x9F) || (point >= 0x2028 && point <= 0x202E) ||
         (point >= 0x2066 && point <= 0x2069);
}

}  // namespace

std::string vtext(fmt::string_view pattern, fmt::format_args args) {
  return fmt::vformat(pattern, args);
}

std::string printable(std::string_view raw) {
  std::string shown;
  while (!raw.empty()) {
    const auto point = first_code_point(raw);
    if (point && !steers_terminal(point->value)) {
      shown += raw.substr(0, point->length);
    } else if (point && point->length > 1) {
      shown += text("\\u{:04x}", static_cast<unsigned>(point->value));
    } else {
      shown += text("\\x{:02x}", static_cast<unsigned char>(raw.front()));
    }
    raw.remove_prefix(point ? point->length : 1);
  }
  return shown;
}

std::string_view without_query(std::string_view url) {
  return url.starts_with("s3://") ? url : url.substr(0, url.find_first_of("?#"));
}

std::string public_url(std::string_view url) {
  const std::string start = lower_case(url.substr(0, 8));
  if (!start.starts_with("http://") && start != "https://" && !start.starts_with("s3://"))
    return std::string(url);
  std::string shown(without_query(url));
  const std::size_t host = shown.find("://") + 3;
  const std::size_t at = shown.substr(0, shown.find('/', host)).rfind('@');
  return at == std::string::npos ? shown : shown.erase(host, at + 1 - host);
}

std::string quote(std::string_view given) {
  constexpr std::size_t kKeptAtEachEnd = 512;
  const std::string raw = public_url(given);
  if (raw.size() <= 2 * kKeptAtEachEnd) return text("'{}'", printable(raw));
  return text("'{}...{}'", printable(raw.substr(0, kKeptAtEachEnd)),
              printable(raw.substr(raw.size() - kKeptAtEachEnd)));
}

bool is_utf8(std::string_view raw) {
  while (!raw.empty()) {
    const auto point = first_code_point(raw);
    if (!point) return false;
    raw.remove_prefix(point->length);
  }
  return true;
}

std::string lower_case(std::string_view words) {
  std::string lower(words);
  std::ranges::transform(lower, lower.begin(), [](unsigned char one) { return std::tolower(one); });
  return lower;
}

std::string trimmed(std::string_view words) {
  constexpr std::string_view kBlanks = " \t\r\n";
  const std::size_t first = words.find_first_not_of(kBlanks);
  if (first == std::string_view::npos) return "";
  return std::string(words.substr(first, words.find_last_not_of(kBlanks) + 1 - first));
}

std::string hex_hash(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return text("{:016x}{:016x}", hash.high64, hash.low64);
}

std::string human_bytes(std::uint64_t bytes) {
  if (bytes < 1024) return text("{} B", bytes);
  constexpr std::array kUnits{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double amount = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; amount >= 1023.95; ++unit) amount /= 1024;
  return text("{:.1f} {}", amount, kUnits.at(unit));
}

std::string count_of(std::uint64_t count, std::string_view noun) {
  return text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace vramp::detail
