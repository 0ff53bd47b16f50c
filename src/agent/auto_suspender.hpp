#pragma once

namespace vramp::detail {

class Tenant;

/// The body of the thread that suspends this process when the keeper says so, and resumes it when a
/// thread waits at the gate.
[[noreturn]] void run_auto_suspender(Tenant& tenant) noexcept;

}  // namespace vramp::detail
