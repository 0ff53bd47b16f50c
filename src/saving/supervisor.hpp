#pragma once

#include <array>
#include <csignal>
#include <thread>

#include "saving/manifest.hpp"
#include "suspend/launch.hpp"

// CRIU saves a whole session, and no terminal or file can stand in for another at the restore. So a
// savable tree has a session of its own, and pipes for its input and output. The command that
// started or restored it stays as its supervisor, which passes on those bytes, signals and the exit
// status. If the supervisor is killed, so is the tree's root.

namespace vramp::detail {

inline constexpr std::array kSignalsToEnd{SIGHUP, SIGINT, SIGQUIT, SIGTERM};

/// What a supervisor shows to `vramp save`, in a memory file.
struct Supervision {
  static constexpr RecordKind kKind = RecordKind::supervision;

  std::int32_t supervisor = 0;
  std::int32_t root = 0;
  Invocation invocation{};
  std::vector<std::uint64_t> standard_pipes{};

  static auto fields(auto& self) {
    return std::tuple(field(1, self.supervisor), field(2, self.root), field(3, self.invocation),
                      field(4, self.standard_pipes));
  }

  /// `pid` is the supervisor or the root. Throws Error (refused) for a tree that is not savable.
  static Supervision of(pid_t pid);

  /// The supervisor then takes the root's death for a success.
  void announce_saved() const;
};

class Supervisor {
 public:
  /// Makes the pipes. Call it before any thread is started, since it blocks signals.
  Supervisor();

  /// The tree's end of stdin, stdout or stderr.
  [[nodiscard]] int tree_end(std::size_t stream) const { return tree_ends_.at(stream).get(); }

  /// Starts passing on the bytes of the tree, whose root is a child of this thread.
  void adopt(pid_t root, Invocation invocation);

  /// Exits as the root does.
  [[noreturn]] void wait_and_exit();

  /// Lets this process get signals as it did before.
  void unblock_signals() const noexcept;

  /// Whether this process was told to end, and has not yet passed that on to its tree.
  static bool has_signal_to_end();

 private:
  /// Passes signals on until the root has ended, and returns its wait status.
  [[nodiscard]] int await_root() const;

  void relay(int from, int to);

  sigset_t earlier_signals_{};
  std::array<Descriptor, 3> tree_ends_;
  std::array<Descriptor, 3> own_ends_;
  Descriptor marker_;
  pid_t root_ = 0;
  std::atomic<bool> has_ended_{false};
  std::vector<std::thread> output_threads_;
};

/// As become_program(), with this process as the supervisor.
[[noreturn]] void run_savable(const LaunchOptions& options);

}  // namespace vramp::detail
