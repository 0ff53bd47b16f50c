#include "vramp/suspension.hpp"

#include <unistd.h>

#include "agent/agent.hpp"
#include "base/failure.hpp"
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
    return detail::Transaction(pid, options.deadline).resume(options.wait);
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
              "`vramp ls` shows those that are.");
}

}  // namespace vramp
