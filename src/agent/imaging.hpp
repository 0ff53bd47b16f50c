#pragma once

#include "suspend/agent_protocol.hpp"

// What a suspended process does before CRIU saves it, and after CRIU has restored it. Its sockets
// need nothing: a restore finds them hung up, as if the keeper or a guard had been killed.

namespace vramp::detail {

/// Step::detach. The next wake undoes it.
void detach_for_image(const AgentRequest& request);

/// Step::adopt.
void adopt_from_image(const AgentRequest& request);

}  // namespace vramp::detail
