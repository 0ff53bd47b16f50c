#pragma once

#include <optional>
#include <span>

#include "base/descriptor.hpp"
#include "suspend/agent_protocol.hpp"
#include "suspend/process_handle.hpp"
#include "vramp/deadline.hpp"

namespace vramp::detail {

/// A command's connection to the agent in a process. Move-only.
class AgentLink {
 public:
  /// Nothing if the process has no agent. Throws Error (refused) if it cannot be reached.
  static std::optional<AgentLink> open(const ProcessHandle& process);

  /// Asks for the status. Throws Error (timed_out) if the agent is silent for seconds.
  void greet(const Deadline& deadline);

  /// Throws what the step did, and Error (not_found) if the process ends. If `deadline` comes
  /// first, the connection ends, once the agent has undone a drain or a save.
  void ask(const AgentRequest& request, const Deadline& deadline = {},
           std::span<const Descriptor> lent = {});

  /// The two halves of ask(), so that several agents can work at once. Call greet() first.
  void send(const AgentRequest& request, std::span<const Descriptor> lent);
  void await_reply(const Deadline& deadline);

  /// As of the last answer.
  [[nodiscard]] const AgentStatus& status() const noexcept { return status_; }
  [[nodiscard]] bool connected() const noexcept { return static_cast<bool>(socket_); }

 private:
  AgentLink(pid_t pid, Descriptor socket) : pid_(pid), socket_(std::move(socket)) {}
  std::string receive(const Deadline& deadline);
  void take_in(std::string_view answer);
  void abandon();

  pid_t pid_;
  Descriptor socket_;
  AgentStatus status_;
  Step step_under_way_ = Step::status;
  bool is_of_first_release_ = false;
};

}  // namespace vramp::detail
