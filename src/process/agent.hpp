#pragma once

namespace vramp::detail {

/// Whose calls of the driver pass the gate.
enum class Gated { only_vramps, all };

/// Starts the thread that lets the user's commands suspend and resume this process, unless it runs
/// already. Thread-safe.
void start_agent(Gated gated);

}  // namespace vramp::detail
