#include "process/family.hpp"

#include <unistd.h>

#include <algorithm>

#include "device/checkpoint_driver.hpp"
#include "process/reach.hpp"

namespace vramp::detail {

std::vector<Member> cuda_family(pid_t pid, Turns* turns, const Deadline& deadline) {
  const Process root(pid);
  std::vector<pid_t> pids = root.handle().descendants();
  std::erase(pids, getpid());
  pids.push_back(pid);
  std::sort(pids.begin(), pids.end());

  std::vector<Member> family;
  for (const pid_t member : pids) {
    if (turns != nullptr) turns->take_process(member, deadline);
    try {
      const Process process = member == pid ? root : Process(member);
      if (const auto state = reach(process.handle(), driver_process_state))
        family.push_back({process, static_cast<ProcessState>(*state)});
    } catch (const Error&) {
      // A descendant that is gone, stopped or another user's matters only if it uses CUDA.
      if (member == pid || has_loaded_the_driver(member)) throw;
    }
  }
  if (!family.empty()) return family;
  throw Error(Errc::refused, std::to_string(pid),
              text("neither process {} nor any descendant has started CUDA", pid));
}

}  // namespace vramp::detail
