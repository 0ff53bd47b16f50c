#pragma once

#include <exception>
#include <functional>

#include "suspend/coordinator.hpp"

namespace vramp::detail {

/// Whether the failure of a step means that the member has ended.
bool has_ended(const std::exception_ptr& failure);

/// Runs `coordinator` to its end on this thread. `take` carries out one order, and throws if that
/// fails; Error (not_found) means that the member has ended. Unless the goal is reached, this
/// throws the first failure.
void drive(Coordinator& coordinator, const std::function<void(const Coordinator::Order&)>& take);

/// Waits for an order that is under way, and throws if it has failed. It is empty if there is
/// nothing left to wait for.
using OrderUnderWay = std::function<void()>;

/// As drive(), but all members begin a step before this waits for any.
void drive_in_parallel(Coordinator& coordinator,
                       const std::function<OrderUnderWay(const Coordinator::Order&)>& begin);

}  // namespace vramp::detail
