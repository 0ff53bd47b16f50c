#pragma once

#include <string>
#include <vector>

#include "suspend/member.hpp"

namespace vramp::detail {

/// What its user should know about a suspension with these options, which has not begun yet.
std::vector<std::string> notes_about(const Member& member, const std::string& folder,
                                     bool keep_context);

/// Why the driver alone takes its steps, as the rest of a sentence that begins "process 12".
std::string_view why_without_agent(const Member& member);

}  // namespace vramp::detail
