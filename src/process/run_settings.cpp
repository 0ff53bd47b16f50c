#include "process/run_settings.hpp"

#include <cerrno>
#include <charconv>
#include <cstdlib>

#include "base/random.hpp"
#include "base/settings.hpp"
#include "base/system_error.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"

namespace vramp::detail {
namespace {

constexpr const char* kRunVariable = "VRAMP_RUN";

}  // namespace

void RunSettings::put_in_environment() const {
  WireWriter writer;
  writer.put(*this);
  std::string digits;
  for (const char byte : writer.bytes()) digits += text("{:02x}", static_cast<unsigned char>(byte));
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
  WireReader reader(bytes);
  RunSettings settings;
  reader.get(settings);
  if (reader.finished()) return settings;
  settings = {};
  settings.tree = unpredictable_number();
  settings.name = program_invocation_short_name;
  return settings;
}

}  // namespace vramp::detail
