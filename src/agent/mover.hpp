#pragma once

namespace vramp::detail {

class Tenant;

/// The body of the thread that suspends this process when the keeper says so, and resumes it when a
/// thread waits at the gate.
[[noreturn]] void move_as_told(Tenant& tenant) noexcept;

}  // namespace vramp::detail
