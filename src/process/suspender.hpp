#pragma once

#include <atomic>
#include <map>
#include <mutex>

#include "snapshot/image.hpp"
#include "process/agent_protocol.hpp"

namespace vramp::detail {

/// Takes the steps of a suspension on this very process. Thread-safe.
class Suspender {
 public:
  static Suspender& of_this_process();

  /// Lets the process exit, from any stage, without the GPU. Exit handlers that are registered
  /// after the latest call come first.
  static void prepare_for_exit();

  /// On a thread that is exempt from the gate. A step that does not start from the present stage is
  /// refused. `deadline` ends a hold or a save.
  void take(const AgentRequest& request, const Deadline& deadline);

  /// Releases the process unless it is parked, and returns host memory that is not to be kept.
  void settle() noexcept;

  [[nodiscard]] bool is_exiting() const noexcept { return exiting_; }

  /// It never waits for a step.
  AgentStatus status();

  /// Nor does this, which is also quick.
  struct Whereabouts {
    Stage stage = Stage::running;
    bool is_asleep = false;
    bool is_on_disk = false;
    std::uint64_t stored_bytes = 0;
  };
  Whereabouts whereabouts();

  // For a running process that the keeper may suspend. The first two throw Error (timed_out) if it
  // has work.

  void require_quiet(const Deadline& deadline);
  void hold_for_sleep(const Deadline& deadline);

  /// Held to parked, giving the memory up piece by piece. If it throws it is still held, or else
  /// parked in part.
  void fall_asleep(const AgentRequest& request, const std::function<void()>& freed);

 private:
  void hold(const Deadline& deadline);
  static void quieten(const Deadline& deadline);
  std::map<Device*, std::vector<Mapping>> mappings_to_save();
  void save(const AgentRequest& request, const Deadline& deadline);
  void wake();
  void release() noexcept;
  void meet_exit() noexcept;

  template <class Change>
  void publish(Change change);
  void publish_stored_bytes();

  std::mutex step_mutex_;
  std::map<Device*, Image> images_;
  bool keep_copy_ = false;
  std::atomic<bool> exiting_{false};

  std::mutex status_mutex_;  // Changes need both.
  AgentStatus status_;
  bool is_checkpointed_ = false;
};

}  // namespace vramp::detail
