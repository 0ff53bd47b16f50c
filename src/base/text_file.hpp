#pragma once

#include <string>

namespace vramp::detail {

/// The text of a file as editors save it, in UTF-8 and without a byte order mark. Throws Error
/// (invalid_file) about `file` for UTF-16 that cannot be read.
std::string decode_text(std::string bytes, const std::string& file);

}  // namespace vramp::detail
