#pragma once

#include "format/safetensors.hpp"

namespace vramp::detail {

/// The header's entries as written: each is well formed, but they are neither sorted nor checked
/// against each other or the data.
Header read_header_entries(std::string_view json, const std::string& file);

}  // namespace vramp::detail
