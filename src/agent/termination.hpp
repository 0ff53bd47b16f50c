#pragma once

// A program's own handler of SIGTERM may come to wait at the closed gate. So while it is suspended
// the handler still runs, and the process is killed if it has not ended a few seconds later.
// Callers serialize.

namespace vramp::detail {

void limit_termination() noexcept;
void leave_termination_alone() noexcept;

}  // namespace vramp::detail
