#include "suspend/run_settings.hpp"

#include <cerrno>
#include <charconv>
#include <cstdlib>

#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "suspend/first_release.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kRunVariable = "VRAMP_RUN";

}  // namespace

void RunSettings::put_in_environment() const {
  std::string digits;
  for (const char byte : encode_record(*this))
    digits += text("{:02x}", static_cast<unsigned char>(byte));
  if (setenv(kRunVariable, digits.c_str(), 1) != 0) throw system_error(errno, "set", kRunVariable);
}

RunSettings RunSettings::from_environment() {
  const std::string digits = environment(kRunVariable).value_or("");
  std::string bytes;
  for (std::size_t at = 0; at + 2 <= digits.size(); at += 2) {
    unsigned char byte = 0;
    std::from_chars(&digits[at], &digits[at + 2], byte, 16);
    bytes += static_cast<char>(byte);
  }
  if (auto settings = first_release::decode_either<RunSettings>(bytes)) return std::move(*settings);
  RunSettings settings;
  settings.tree = unpredictable_number();
  settings.name = program_invocation_short_name;
  return settings;
}

}  // namespace vramp::detail
