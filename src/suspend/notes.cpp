#include "suspend/notes.hpp"

#include "base/text.hpp"
#include "suspend/peers.hpp"

namespace vramp::detail {

std::string_view why_without_agent(const Member& member) {
  if (member.state() != ProcessState::running) return "was locked by another tool";
  return has_mapped(member.pid(), "/libvramp-preload.so")
             ? "has reached the driver in a way that `vramp run` cannot see"
             : "is not under `vramp run`";
}

std::vector<std::string> notes_about(const Member& member, const std::string& folder,
                                     bool keep_context) {
  const AgentStatus* agent = member.agent();
  std::vector<std::string> notes;
  if (is_away(member.stage()) && !folder.empty() && (agent == nullptr || agent->folder != folder)) {
    notes.push_back(
        text("process {} was suspended already, so its bytes stay where they are, and not in {}",
             member.pid(), quote(folder)));
  }
  if (member.stage() == Stage::checkpointed) return notes;
  if (agent == nullptr) {
    return {
        text("process {} {}, so it took the driver's own path. That is slow, and cannot see memory "
             "imported from another process, with which it could never resume",
             member.pid(), why_without_agent(member))};
  }
  std::string kinds =
      keep_context && has_shares(member.process().handle()) ? "what it shares with others" : "";
  for (const std::string& kind : agent->unmanaged) kinds += (kinds.empty() ? "" : "; ") + kind;
  if (!agent->gated) kinds = "all that it did not get from vramp";
  if (kinds.empty()) return notes;
  notes.push_back(
      text("process {} has memory that {}: {}", member.pid(),
           keep_context ? "stays on the GPU with its context" : "only the driver's slow path moves",
           kinds));
  return notes;
}

}  // namespace vramp::detail
