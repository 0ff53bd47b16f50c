#include "base/thread.hpp"

#include <pthread.h>

#include "base/system_error.hpp"

namespace vramp::detail {

SignalsBlocked::SignalsBlocked() {
  sigset_t all;
  sigfillset(&all);
  for (const int fault : {SIGSEGV, SIGBUS, SIGFPE, SIGILL}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &previous_);
}

SignalsBlocked::~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &previous_, nullptr); }

std::thread start_thread(const char* name, std::function<void()> body) {
  // A new thread inherits its creator's mask, which leaves no moment in which it is exposed.
  const SignalsBlocked blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      body();
    });
  } catch (const std::system_error& error) {
    throw system_error(error.code().value(), "start the thread", name);
  }
}

}  // namespace vramp::detail
