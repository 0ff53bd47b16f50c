#pragma once

#include <string>
#include <vector>

#include "process/member.hpp"

namespace vramp::detail {

/// What its user should know about a suspension with these options, which has not begun yet.
std::vector<std::string> notes_about(const Member& member, const std::string& folder,
                                     bool keep_context);

}  // namespace vramp::detail
