#pragma once

#include <condition_variable>
#include <thread>

#include "base/mutex.hpp"
#include "snapshot/worker_link.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

/// Has the worker make and fill pieces of memory for one wake, as fast as the process is granted
/// room for them. It works on a thread of its own and calls no driver, so it can begin before the
/// process is restored. Destruction gives up the pieces that have not been taken.
class Prefill {
 public:
  /// It has `worker` to itself until destruction. `leave_free` stays untouched, on the GPU and in
  /// the process's grants, until the first take(). `filled` has the memory of the first pieces, if
  /// they have been filled already.
  Prefill(WorkerLink& worker, Device& gpu, std::vector<WorkerPiece> pieces,
          std::uint64_t leave_free, std::vector<Descriptor> filled);
  Prefill(const Prefill&) = delete;
  Prefill& operator=(const Prefill&) = delete;
  ~Prefill();

  /// Waits for the next piece, whose room the caller has taken from the account. The descriptor is
  /// empty if the worker has not filled it.
  Descriptor take();

 private:
  enum class State { waiting, asked, settled };

  void run();
  void report_filled() REQUIRES(mutex_);
  std::optional<std::size_t> next_to_ask() REQUIRES(mutex_);

  WorkerLink& worker_;
  Device& gpu_;
  const std::vector<WorkerPiece> pieces_;

  Mutex mutex_;
  std::condition_variable changed_;
  std::vector<State> states_ GUARDED_BY(mutex_);
  std::vector<Descriptor> filled_ GUARDED_BY(mutex_);
  std::size_t with_room_ GUARDED_BY(mutex_) = 0;  // How many calls of take() have begun.
  std::uint64_t leave_free_ GUARDED_BY(mutex_);
  bool has_ended_ GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace vramp::detail
