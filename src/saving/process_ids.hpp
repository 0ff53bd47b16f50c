#pragma once

#include <span>
#include <vector>

#include "suspend/process_handle.hpp"
#include "vramp/deadline.hpp"

// CRIU gives each process and thread the id that it had, so those have to be free at a restore.
// After a boot the kernel hands out the low ones first.

namespace vramp::detail {

/// It is true for a zombie too, although that keeps its id.
bool has_exited(pid_t pid);

/// Has the kernel go on in the upper half of the ids, if it is not there yet. Where it goes on is
/// random, so that trees from different boots seldom have the same ids.
void skip_to_high_ids();

/// Throws Error (refused) unless all are free. It keeps new processes from getting one of them.
void set_ids_aside(std::span<const pid_t> ids);

std::vector<pid_t> thread_ids_of(std::span<const pid_t> pids);

/// Stops a process and all its descendants, and lets them go on at destruction. Throws Error
/// (refused) if its session has other processes too.
class StoppedTree {
 public:
  StoppedTree(const ProcessHandle& root, const Deadline& deadline);
  StoppedTree(const StoppedTree&) = delete;
  StoppedTree& operator=(const StoppedTree&) = delete;
  ~StoppedTree();

  /// The root first.
  [[nodiscard]] const std::vector<pid_t>& pids() const noexcept { return pids_; }

  /// Kills them, and waits a while for their ids to come free.
  void end();

 private:
  void send_to_all(int signal) const noexcept;

  std::vector<pid_t> pids_;
};

}  // namespace vramp::detail
