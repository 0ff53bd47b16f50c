#pragma once

#include <optional>

#include "suspend/agent_link.hpp"
#include "suspend/locks.hpp"
#include "vramp/suspension.hpp"

namespace vramp::detail {

/// One CUDA process of a family, whose steps are taken by its agent, or else by the driver alone.
/// Without an agent it is locked from held to parked, and the other steps do nothing. Move-only.
class Member {
 public:
  enum class Purpose { look, change };

  /// Nothing if it has not started CUDA, or only NVML has. To change it, this waits for its agent's
  /// claim.
  static std::optional<Member> of(const Process& process, Purpose purpose,
                                  const Deadline& deadline);

  [[nodiscard]] const Process& process() const noexcept { return process_; }
  [[nodiscard]] pid_t pid() const noexcept { return process_.pid(); }
  [[nodiscard]] Stage stage() const noexcept { return stage_; }

  /// When it was found.
  [[nodiscard]] ProcessState state() const noexcept { return state_; }

  /// Null if the driver alone takes its steps.
  [[nodiscard]] const AgentStatus* agent() const noexcept {
    return agent_ ? &agent_->status() : nullptr;
  }

  /// What its agent knows would not survive, even if the driver takes the steps.
  [[nodiscard]] const ReportedObstacle& obstacle() const noexcept { return obstacle_; }

  /// The shared memory that it has let go of, and has to make again.
  [[nodiscard]] std::uint64_t detached_bytes() const noexcept;

  [[nodiscard]] WakeRule wake_rule() const noexcept {
    return agent_ ? agent_->status().state.wake : WakeRule::on_command;
  }

  /// Has an agent begin a step, or has the driver take all of it. An agent of this user's keeps
  /// `locks` through the step, even if the caller is killed.
  void begin(const AgentRequest& request, const StepLocks& locks);

  /// Waits for that step, which leads to `next`. `deadline` ends a drain or a save, and the process
  /// then runs again.
  void finish(Step step, Stage next, const Deadline& deadline);

  /// Has its agent take Step::take_filled.
  void hand_filled(const std::string& uuid, std::span<const Descriptor> filled);

 private:
  Member(Process process, ProcessState state, std::optional<AgentLink> agent);
  void take_by_driver(const AgentRequest& request);

  Process process_;
  ProcessState state_;
  std::optional<AgentLink> agent_;
  ReportedObstacle obstacle_;
  Stage stage_ = Stage::running;
};

}  // namespace vramp::detail
