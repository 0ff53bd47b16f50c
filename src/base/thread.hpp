#pragma once

#include <csignal>
#include <functional>
#include <thread>

namespace vramp::detail {

/// Blocks all signals but faults on this thread, until destruction.
class SignalsBlocked {
 public:
  SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  sigset_t previous_{};
};

/// A thread that takes no signals, so the program's handlers run where it expects them.
/// `name` has at most 15 characters. `body` must not throw.
std::thread start_thread(const char* name, std::function<void()> body);

}  // namespace vramp::detail
