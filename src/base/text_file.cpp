#include "base/text_file.hpp"

#include <iconv.h>

#include <cstdint>

#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

std::string from_utf16(std::string utf16, const std::string& file) {
  std::string utf8(2 * utf16.size(), '\0');
  char* in = utf16.data();
  char* out = utf8.data();
  std::size_t in_left = utf16.size();
  std::size_t out_left = utf8.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  if (reinterpret_cast<std::intptr_t>(converter) != -1) {
    iconv(converter, &in, &in_left, &out, &out_left);
    iconv_close(converter);
  }
  if (in_left > 0) {
    throw Error(Errc::invalid_file, file, text("{} is UTF-16 that cannot be read", quote(file)),
                "Save it as UTF-8.");
  }
  utf8.resize(utf8.size() - out_left);
  return utf8;
}

}  // namespace

std::string decode_text(std::string bytes, const std::string& file) {
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF"))
    bytes = from_utf16(std::move(bytes), file);
  if (bytes.starts_with("\xEF\xBB\xBF")) bytes.erase(0, 3);
  return bytes;
}

}  // namespace vramp::detail
