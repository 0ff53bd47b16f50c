#pragma once

#include <functional>

#include "suspend/coordinator.hpp"

namespace vramp::detail {

/// Runs `coordinator` to its end on this thread. `take` carries out one order, and throws if that
/// fails; Error (not_found) means that the member has ended. Unless the goal is reached, this
/// throws the first failure.
void drive(Coordinator& coordinator, const std::function<void(const Coordinator::Order&)>& take);

}  // namespace vramp::detail
