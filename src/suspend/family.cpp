#include "suspend/family.hpp"

#include <unistd.h>

#include "base/failure.hpp"
#include "base/text.hpp"
#include "suspend/peers.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

std::vector<Member> cuda_family(pid_t pid, FileLocks* locks, const Deadline& deadline) {
  const Process root(pid);
  std::set<pid_t> pids{pid};
  for (const pid_t descendant : root.handle().descendants()) pids.insert(descendant);
  if (pid != getpid()) pids.erase(getpid());
  add_sharers(pids);
  if (pid != getpid() && pids.erase(getpid()) > 0 && locks != nullptr &&
      has_shares(ProcessHandle(getpid()))) {
    throw Error(Errc::refused, std::to_string(pid), "it shares memory with the calling process",
                "Nothing has changed. Ask from a process outside the group.");
  }

  const auto purpose = locks != nullptr ? Member::Purpose::change : Member::Purpose::look;
  std::vector<Member> family;
  for (const pid_t one : pids) {
    if (locks != nullptr) locks->take_process(one, deadline);
    try {
      if (auto member = Member::of(one == pid ? root : Process(one), purpose, deadline))
        family.push_back(std::move(*member));
    } catch (const Error& error) {
      // A descendant that is gone, stopped or another user's matters only if it uses CUDA.
      if (one == pid || (error.code() != Errc::not_found && has_mapped(one, "/libcuda.so"))) throw;
    }
  }
  return family;
}

void refuse_newcomers(std::span<const Member> family) {
  std::set<pid_t> pids;
  for (const Member& member : family) pids.insert(member.pid());
  add_sharers(pids);
  for (const Member& member : family) pids.erase(member.pid());
  for (const pid_t pid : pids) {
    bool is_sharer = false;
    failure_of([&] { is_sharer = has_shares(ProcessHandle(pid)); });
    if (!is_sharer) continue;
    throw Error(Errc::refused, std::to_string(pid),
                text("process {} has just begun to share its memory", pid),
                "Nothing has changed. Try again, and that process is suspended too.");
  }
}

void require_cuda(pid_t pid, std::span<const Member> family) {
  if (!family.empty()) return;
  throw Error(Errc::refused, std::to_string(pid),
              text("neither process {} nor any descendant has started CUDA", pid));
}

ProcessState state_of(std::span<const Member> family) {
  const auto distance = [](ProcessState state) {
    const std::uint64_t value = static_cast<std::uint32_t>(state);
    return state == ProcessState::parked ? 3 : 2 * value;  // Between locked and checkpointed.
  };
  ProcessState furthest = ProcessState::running;
  for (const Member& member : family) {
    if (distance(member.state()) > distance(furthest)) furthest = member.state();
  }
  return furthest;
}

}  // namespace vramp::detail
