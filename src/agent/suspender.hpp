#pragma once

#include <atomic>
#include <map>

#include "agent/meeting.hpp"
#include "base/mutex.hpp"
#include "device/room_requests.hpp"
#include "snapshot/image.hpp"
#include "suspend/agent_protocol.hpp"

namespace vramp::detail {

/// Takes the steps of a suspension on this very process. Thread-safe.
class Suspender {
 public:
  static Suspender& of_this_process();

  /// Lets the process exit, from any stage, without the GPU. Exit handlers that are registered
  /// after the latest call come first.
  static void prepare_for_exit();

  /// Call it on a thread that is exempt from the gate. A step that does not start from the present
  /// stage is refused. `deadline` ends a drain, a save, or a wake's wait for the rest of the group.
  void take(const AgentRequest& request, const Deadline& deadline);

  /// Has the parked process let go of its shares, once the rest of its group is parked too.
  void unshare(const Deadline& deadline);

  /// Call it after a command's drain, since no call can end that hold. See agent/termination.hpp.
  void limit_termination_while_held();

  struct Selection {
    std::uint64_t copy_bytes = 0;  ///< The room that the process's copies will need in all.
    bool is_enough = true;         ///< Whether no more is left on the GPUs than may stay.
  };

  /// Chooses the memory that the next saving step takes from a held or partly parked process: all
  /// of it, or so much that at most `may_stay` is left. Call it before every such step.
  Selection select(const std::optional<GpuBytes>& may_stay, const Deadline& deadline,
                   SavePurpose purpose = SavePurpose::parking);

  /// Takes Step::save_and_evacuate or Step::park_part, and calls `freed` after each piece. A GPU's
  /// bytes go to `spill` if host memory is short and that is not empty. If it throws after any
  /// memory has left, the process is partly parked.
  void save_and_evacuate(const AgentRequest& request, const std::string& spill,
                         const std::function<void()>& freed);

  /// Throws Error (timed_out) if the running process has work in flight, and what a drain would.
  void require_quiet(const Deadline& deadline, bool keeps_context);

  /// The next restore is onto those GPUs.
  void restore_by(const GpuMoves& moves);

  /// For a process that is about to be saved: see Image::plan_wake(). Only plans with pieces.
  std::vector<WakePlan> plan_wakes();

  /// The next wake maps `filled`, the first pieces of that GPU's plan. They are given up if the
  /// claim ends first.
  void take_filled(const std::string& uuid, std::vector<Descriptor> filled);

  /// Releases the process unless it is parked, and returns host memory that is not to be kept.
  void release_unless_parked() noexcept;

  /// It never waits for a step.
  AgentStatus status();

  struct Summary {
    MemberState state;
    std::uint64_t host_bytes = 0;
    std::uint64_t disk_bytes = 0;
    Savings savings;

    /// The free memory that a restore needs, margin included, as of the last checkpoint.
    BytesByUuid restore_needs;
  };

  /// It never waits for a step either, and is quick.
  Summary summary();

 private:
  /// The state to which the step leads. Throws if it cannot be taken now.
  [[nodiscard]] MemberState destination_of(Step step) const REQUIRES(step_mutex_);
  void close(const AgentRequest& request) REQUIRES(step_mutex_);
  void drain(const Deadline& deadline) REQUIRES(step_mutex_);

  /// The result also ends when the process exits, or the rest of its group is long in coming.
  [[nodiscard]] Deadline for_the_group(const Deadline& deadline) const;
  void save_in_pieces(const AgentRequest& request, const std::string& spill,
                      const std::function<void()>& freed) REQUIRES(step_mutex_);

  /// Where the process is while its saved memory is off the GPU and its context is on it.
  [[nodiscard]] MemberState parked_state() const REQUIRES(step_mutex_);
  void save(const AgentRequest& request, const Deadline& deadline) REQUIRES(step_mutex_);
  void checkpoint(const AgentRequest& request) REQUIRES(step_mutex_);
  void let_go_of_shares(const Deadline& deadline) REQUIRES(step_mutex_);
  void restore() REQUIRES(step_mutex_);
  void wake(const Deadline& deadline) REQUIRES(step_mutex_);
  void wake_images() REQUIRES(step_mutex_);
  void tell_workers(bool is_wanted) noexcept REQUIRES(step_mutex_);
  void release() noexcept REQUIRES(step_mutex_);
  void on_process_exit() noexcept;

  void publish_copied_bytes(std::uint64_t bytes);
  void publish_state(MemberState state) REQUIRES(step_mutex_);
  void publish_stored_bytes() REQUIRES(step_mutex_);

  Mutex step_mutex_;
  std::map<Device*, Image> images_ GUARDED_BY(step_mutex_);
  GpuMoves moves_ GUARDED_BY(step_mutex_);
  std::optional<Meeting> meeting_ GUARDED_BY(step_mutex_);  // From closing until it has drained.
  std::map<std::uint64_t, Descriptor> group_markers_ GUARDED_BY(step_mutex_);  // Until it runs.
  bool keeps_context_ GUARDED_BY(step_mutex_) = false;
  bool keep_copy_ GUARDED_BY(step_mutex_) = false;
  bool is_all_saved_ GUARDED_BY(step_mutex_) = false;
  bool is_own_checkpoint_ GUARDED_BY(step_mutex_) = false;  // So `restore_needs_` is of that one.
  MemberState state_ GUARDED_BY(step_mutex_);  // `status_` has a copy, for those that cannot wait.
  std::atomic<bool> exiting_{false};

  Mutex status_mutex_;
  AgentStatus status_ GUARDED_BY(status_mutex_);
  BytesByUuid restore_needs_ GUARDED_BY(status_mutex_);
};

}  // namespace vramp::detail
