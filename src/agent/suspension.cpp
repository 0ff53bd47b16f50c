#include "vramp/suspension.hpp"

#include <unistd.h>

#include <thread>

#include "agent/agent.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "suspend/roster.hpp"
#include "suspend/transaction.hpp"

namespace vramp {

SuspensionReport suspend(pid_t pid, const SuspendOptions& options) {
  return detail::while_trying(detail::text("cannot suspend process {}", pid), [&] {
    if (pid == getpid()) detail::start_agent(detail::Gated::only_vramps);
    return detail::Transaction(pid, options.deadline).suspend(options);
  });
}

SuspensionReport resume(pid_t pid, const ResumeOptions& options) {
  return detail::while_trying(detail::text("cannot resume process {}", pid), [&] {
    using namespace std::chrono;
    // Others may need a partly parked process's memory, so it is let go between attempts.
    for (const auto start = steady_clock::now();; std::this_thread::sleep_for(250ms)) {
      const auto left = options.wait - duration_cast<milliseconds>(steady_clock::now() - start);
      detail::Transaction transaction(pid, options.deadline);
      if (left <= 0ms || !transaction.has_partly_parked_member()) return transaction.resume(left);
      try {
        return transaction.resume(0ms);
      } catch (const OutOfMemory& full) {
        detail::log(full.what());
      }
    }
  });
}

ProcessState process_state(pid_t pid, const Deadline& deadline) {
  const auto family = detail::cuda_family(pid, nullptr, deadline);
  detail::require_cuda(pid, family);
  return detail::state_of(family);
}

pid_t find_process(std::string_view name) {
  if (const auto pid = detail::process_named(name)) return *pid;
  throw Error(Errc::not_found, std::string(name),
              detail::text("no process is named {}", detail::quote(name)),
              "`vramp ls` lists the names.");
}

}  // namespace vramp
