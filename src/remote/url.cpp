#include "remote/url.hpp"

#include <charconv>

#include "base/text.hpp"

namespace vramp::detail {

bool is_url(std::string_view word) noexcept {
  return word.starts_with("https://") || word.starts_with("http://") || word.starts_with("s3://");
}

std::string last_part_of_url(std::string_view url) {
  const std::string shown = public_url(url);
  return shown.substr(shown.rfind('/') + 1);
}

std::string url_beside(std::string_view url, std::string_view relative) {
  const std::string_view path = without_query(url);
  return text("{}{}{}", path.substr(0, path.rfind('/') + 1),
              url.starts_with("s3://") ? std::string(relative) : percent_encoded(relative, "/"),
              url.substr(path.size()));
}

std::string percent_encoded(std::string_view plain, std::string_view kept) {
  std::string encoded;
  for (const char one : plain) {
    const bool is_plain = (one >= 'a' && one <= 'z') || (one >= 'A' && one <= 'Z') ||
                          (one >= '0' && one <= '9') || one == '-' || one == '.' || one == '_' ||
                          one == '~' || kept.find(one) != std::string_view::npos;
    encoded += is_plain ? std::string(1, one) : text("%{:02X}", static_cast<unsigned char>(one));
  }
  return encoded;
}

std::string percent_decoded(std::string_view encoded) {
  std::string plain;
  for (std::size_t at = 0; at < encoded.size(); ++at) {
    unsigned char byte = 0;
    const char* const digits = encoded.data() + at + 1;
    if (encoded[at] == '%' && at + 2 < encoded.size() &&
        std::from_chars(digits, digits + 2, byte, 16).ptr == digits + 2) {
      plain += static_cast<char>(byte);
      at += 2;
    } else {
      plain += encoded[at] == '+' ? ' ' : encoded[at];
    }
  }
  return plain;
}

}  // namespace vramp::detail
