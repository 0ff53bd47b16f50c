#pragma once

#include <string>
#include <string_view>

// Pure functions on https://, http:// and s3:// addresses.

namespace vramp::detail {

bool is_url(std::string_view word) noexcept;

/// What follows the last slash of its path.
std::string last_part_of_url(std::string_view url);

/// The address of `relative`, a plain path, in the folder that `url` is in or ends in.
std::string url_beside(std::string_view url, std::string_view relative);

/// Percent-encodes all but letters, digits, "-._~" and the characters in `kept`.
std::string percent_encoded(std::string_view plain, std::string_view kept = {});

/// A "+" becomes a space too, as in a form.
std::string percent_decoded(std::string_view encoded);

}  // namespace vramp::detail
