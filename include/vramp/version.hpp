#pragma once

#include <string_view>

namespace vramp {

/// The version of the library that is running, as "MAJOR.MINOR.PATCH".
std::string_view version() noexcept;

}  // namespace vramp
