#pragma once

#include <condition_variable>
#include <deque>

#include "base/mutex.hpp"
#include "device/account.hpp"
#include "protocol/connection.hpp"
#include "suspend/run_settings.hpp"

namespace vramp::detail {

/// A process under `vramp run`, as the keeper's tenant. One thread keeps the connection to the
/// keeper: it reports the account and whether the process is idle, and never calls the driver.
/// Without a keeper, every want is granted. Thread-safe.
class Tenant {
 public:
  /// Call it once the driver has started. Later calls do nothing.
  static void start();

  /// Null before that.
  static Tenant* of_this_process() noexcept;

  /// The process's state, to go with a question to the keeper. It waits until the keeper knows the
  /// process. Nothing while the keeper is stopped.
  std::optional<TenantReport> report_for_question();

  /// For a process that has come from an image. From now on it can wake itself, even without
  /// --idle.
  void adopt(const std::string& name);

  /// Notes that a command's claim has begun or ended.
  void note_command(bool is_there) noexcept;

  /// Where a suspension's `copy_bytes` go: a folder, or for host memory none. Throws OutOfMemory if
  /// that is over its budget and there is no disk.
  struct SaveFolders {
    std::string preferred;
    std::string if_memory_is_short;
  };
  [[nodiscard]] SaveFolders save_folders(std::uint64_t copy_bytes) const;

  [[nodiscard]] const RunSettings& settings() const noexcept { return settings_; }

  // The rest is for the AutoSuspender.

  enum class Task { check_if_idle, leave, come_back };
  Task next_task();

  /// Ends check_if_idle. `obstacle` is what keeps the process from being suspended, if anything.
  void record_idle_check(bool is_finished, std::string obstacle);

  /// The keeper's next order in an eviction. Nothing if a long silence comes first, or a call
  /// unless the process `is_preempted`.
  std::optional<Eviction> next_order(bool is_preempted);
  void note_order_done(const Eviction& order);

  /// Call it with the gate closed.
  [[nodiscard]] bool is_still_idle();

  /// An order that was taken and is not done counts as failed. `trouble` says why, unless the
  /// process was merely busy.
  void end_leaving(std::string trouble);

  /// Has the sleeping process wake, as a call would.
  void request_wake();
  [[nodiscard]] bool is_asked_to_wake();

  /// Waits for the first grant. False if there is no need any more, or if an order comes first.
  [[nodiscard]] bool await_return(Want want);

  /// There is no further task for the time of `pause`.
  void end_returning(std::chrono::milliseconds pause);

 private:
  using Clock = Deadline::Clock;

  void start_auto_suspender();
  void observe() REQUIRES(mutex_);
  TenantReport report() REQUIRES(mutex_);

  [[noreturn]] void stay_connected() noexcept;
  void converse(KeeperConnection& keeper);
  void obey(const Message& message);
  void receive(const Grant& grant) REQUIRES(mutex_);
  void grant_without_keeper() REQUIRES(mutex_);
  void do_without_keeper(Clock::time_point until);
  void await_news(int socket);

  RunSettings settings_;
  std::filesystem::path directory_;
  std::uint64_t id_ = 0;
  Account account_;
  std::atomic<bool> is_commanded_{false};

  // It lets one thread run start(). A survey of the GPUs may start the driver, and holders of
  // `mutex_` may wait for that survey.
  Mutex starting_;
  std::once_flag has_auto_suspender_;
  Mutex mutex_;  // It is taken before the account's.
  std::condition_variable changed_;

  Clock::time_point last_activity_ GUARDED_BY(mutex_) = Clock::now();
  Clock::time_point running_since_ GUARDED_BY(mutex_) = Clock::now();
  Clock::time_point next_task_ GUARDED_BY(mutex_);
  std::optional<Clock::time_point> idle_since_ GUARDED_BY(mutex_);
  Clock::time_point idle_check_began_ GUARDED_BY(mutex_);
  std::string obstacle_ GUARDED_BY(mutex_);
  std::optional<Clock::time_point> obstacle_end_ GUARDED_BY(mutex_);

  std::deque<Eviction> orders_ GUARDED_BY(mutex_);
  Clock::time_point next_order_ GUARDED_BY(mutex_);  // It pauses after one that failed.
  Clock::time_point move_began_ GUARDED_BY(mutex_);
  Clock::duration leaving_time_ GUARDED_BY(mutex_){};  // These two are of the last turn.
  Clock::duration returning_time_ GUARDED_BY(mutex_){};
  std::uint64_t order_taken_ GUARDED_BY(mutex_) = 0;
  OrderResult last_order_ GUARDED_BY(mutex_);

  bool was_away_ GUARDED_BY(mutex_) = false;
  bool is_asked_to_wake_ GUARDED_BY(mutex_) = false;
  bool has_reported_ GUARDED_BY(mutex_) = false;
  bool is_keeper_stopped_ GUARDED_BY(mutex_) = false;
  bool has_lost_a_keeper_ GUARDED_BY(mutex_) = false;
  std::uint64_t grants_seen_ GUARDED_BY(mutex_) = 0;
  std::uint64_t report_requests_seen_ GUARDED_BY(mutex_) = 0;
};

/// What a restore that needs that much room brings back to each GPU.
GpuBytes without_margin(const std::map<std::string, std::uint64_t>& restore_needs);

}  // namespace vramp::detail
