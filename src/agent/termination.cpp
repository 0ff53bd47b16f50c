#include "agent/termination.hpp"

#include <unistd.h>

#include <atomic>
#include <csignal>
#include <ctime>

#include "base/kill_timer.hpp"

namespace vramp::detail {
namespace {

constexpr std::chrono::seconds kTerminationGrace{3};

// Plain globals, since a signal handler reads them.
std::atomic<void (*)(int)> plain_handler{nullptr};
std::atomic<void (*)(int, siginfo_t*, void*)> detailed_handler{nullptr};
std::atomic<timer_t> killer{};
std::atomic<pid_t> killer_is_for{0};  // A forked child has no such timer.
std::atomic<bool> counting_down{false};

struct sigaction programs_action;
bool wrapped = false;

void on_termination(int number, siginfo_t* details, void* context) {
  if (killer_is_for == getpid() && !counting_down.exchange(true))
    start_kill_timer(killer, kTerminationGrace);
  if (const auto handler = detailed_handler.load()) {
    handler(number, details, context);
  } else {
    plain_handler.load()(number);
  }
}

// Only once until it is unwrapped: a handler that the program put in meanwhile may call this one.
void wrap_programs_handler() {
  if (wrapped) return;
  sigaction(SIGTERM, nullptr, &programs_action);
  if (programs_action.sa_handler == SIG_DFL || programs_action.sa_handler == SIG_IGN) return;
  plain_handler = programs_action.sa_handler;
  detailed_handler =
      (programs_action.sa_flags & SA_SIGINFO) != 0 ? programs_action.sa_sigaction : nullptr;
  struct sigaction ours = programs_action;
  ours.sa_sigaction = on_termination;
  ours.sa_flags |= SA_SIGINFO;
  wrapped = sigaction(SIGTERM, &ours, nullptr) == 0;
}

}  // namespace

void limit_termination() noexcept {
  const auto timer = create_kill_timer();
  if (!timer) return;
  killer = *timer;
  counting_down = false;
  killer_is_for = getpid();
  wrap_programs_handler();
}

void leave_termination_alone() noexcept {
  if (killer_is_for.exchange(0) == getpid()) timer_delete(killer);
  struct sigaction current{};
  sigaction(SIGTERM, nullptr, &current);
  if (wrapped && current.sa_sigaction == on_termination)
    wrapped = sigaction(SIGTERM, &programs_action, nullptr) != 0;
}

}  // namespace vramp::detail
