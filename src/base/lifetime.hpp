#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>

// What fork() and exit() do to the library's objects.

namespace vramp::detail {

extern std::atomic<std::uint32_t> forks_so_far;

/// Differs between a process and each child that it forks.
inline std::uint32_t fork_generation() noexcept {
  return forks_so_far.load(std::memory_order_relaxed);
}

/// Remembers the process that made an object. A forked child has none of its threads, and its locks
/// may be held forever, so the child must neither use the object nor release it.
class ForkGuard {
 public:
  [[nodiscard]] bool inherited() const noexcept { return generation_ != fork_generation(); }

  /// Throws Error (forked) in a child.
  void check(std::string_view subject) const;

 private:
  std::uint32_t generation_ = fork_generation();
};

/// The one T of this process. It is never destroyed, so it is safe during exit, and a forked child
/// gets a fresh one. T's constructor must have no side effects: racing callers each run it.
template <class T>
T& process_local() {
  struct Node {
    ForkGuard guard;
    Node* parents = nullptr;  // Keeps what was inherited reachable for leak checkers.
    T value;
  };
  static std::atomic<Node*> current{nullptr};
  Node* seen = current.load(std::memory_order_acquire);
  if (seen != nullptr && !seen->guard.inherited()) return seen->value;
  auto fresh = std::make_unique<Node>();
  fresh->parents = seen;
  return current.compare_exchange_strong(seen, fresh.get()) ? fresh.release()->value : seen->value;
}

/// Makes process_exiting() turn true before the exit handlers that are registered by now run.
void watch_for_exit();
bool process_exiting() noexcept;

}  // namespace vramp::detail
