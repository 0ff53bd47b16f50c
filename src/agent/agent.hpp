#pragma once

namespace vramp::detail {

/// Whose calls of the driver pass the gate.
enum class Gated { only_vramps, all };

/// Starts the thread that lets the user's commands suspend and resume this process, unless it runs
/// already. Thread-safe.
void start_agent(Gated gated);

/// Whether a command waits for the claim. Whoever has it must not wait for other processes then,
/// since the command may hold theirs.
bool is_claim_awaited() noexcept;

/// The right to take steps on this process, which one thread has at a time. At its end a process
/// that is not parked runs again.
class AgentClaim {
 public:
  /// It does not wait.
  AgentClaim();
  AgentClaim(const AgentClaim&) = delete;
  AgentClaim& operator=(const AgentClaim&) = delete;
  ~AgentClaim();

  [[nodiscard]] bool is_held() const noexcept { return is_held_; }

 private:
  bool is_held_;
};

}  // namespace vramp::detail
