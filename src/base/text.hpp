#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace vramp::detail {

std::string vtext(fmt::string_view pattern, fmt::format_args args);

/// fmt::format, with the formatting code compiled once instead of in every file.
template <class... Args>
std::string text(fmt::format_string<Args...> pattern, Args&&... args) {
  return vtext(pattern, fmt::make_format_args(args...));
}

/// `raw` as one line that a terminal shows and never obeys: control characters, direction overrides
/// and invalid UTF-8 become backslash escapes. Applying it twice changes nothing more.
std::string printable(std::string_view raw);

/// An S3 key is taken as it is, so it has no query.
std::string_view without_query(std::string_view url);

/// A URL without its user, password and query, which may be secrets. Only this form is ever shown
/// or stored. Text that is no URL stays as it is.
std::string public_url(std::string_view url);

/// printable() of public_url(), in single quotes, with the middle cut out of very long text.
std::string quote(std::string_view given);

bool is_utf8(std::string_view raw);

std::string lower_case(std::string_view words);

/// Without the spaces, tabs and line ends around it.
std::string trimmed(std::string_view words);

/// A 128-bit hash as 32 hexadecimal digits. Files are named by it, so it must never change.
std::string hex_hash(std::string_view bytes);

/// "512 B", "1.5 GiB".
std::string human_bytes(std::uint64_t bytes);

/// "1 tensor", "2 tensors".
std::string count_of(std::uint64_t count, std::string_view noun);

}  // namespace vramp::detail
