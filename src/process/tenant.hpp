#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "device/admission.hpp"
#include "process/run_settings.hpp"
#include "protocol/connection.hpp"

namespace vramp::detail {

/// A process under `vramp run`, as the keeper's tenant: what it has been granted, what it wants,
/// and whether it is idle. One thread keeps the connection to the keeper, and never calls the
/// driver. Without a keeper, every want is granted. Thread-safe.
class Tenant final : public Admission {
 public:
  /// Once the driver has started. Later calls do nothing.
  static void start();

  /// Null before that.
  static Tenant* of_this_process() noexcept { return static_cast<Tenant*>(admission()); }

  [[nodiscard]] bool await_room(Device& gpu, std::size_t bytes) override;
  void take(Device& gpu, std::size_t bytes) override;
  void settle() noexcept override;
  void take_again(Device& gpu, std::size_t bytes) override;
  void between_restores(Device& gpu, const std::function<void()>& step) override;
  MemoryInfo memory(Device& gpu, MemoryInfo by_driver) override;

  /// Wakes the thread that reports to the keeper. It never blocks.
  void schedule_report() noexcept;

  /// A command's claim begins or ends.
  void note_command(bool is_there) noexcept;

  /// What the driver has just taken off the GPUs.
  void note_context(GpuBytes bytes);

  /// Where a suspension's bytes go: a folder, or for host memory none. Throws OutOfMemory if that
  /// is over its budget and there is no disk.
  struct Places {
    std::string first;
    std::string if_memory_is_short;
  };
  Places places();

  [[nodiscard]] const RunSettings& settings() const noexcept { return settings_; }

  // For the Mover.

  enum class Task { look_for_work, leave, come_back };
  Task next_task();

  /// After look_for_work. `obstacle` is what keeps it from being suspended, if anything.
  void note_look(bool is_finished, std::string obstacle);

  /// With the gate closed. If it is, the process is leaving.
  [[nodiscard]] bool is_still_idle();
  void end_leaving(std::string trouble);

  /// Waits for the first grant. False if there is no need any more.
  [[nodiscard]] bool await_return(Want want);
  void note_restored(const GpuBytes& context);
  void end_returning(bool has_failed);

 private:
  using Clock = Deadline::Clock;
  using Lock = std::unique_lock<std::mutex>;

  /// Posts `want`, and waits until it is answered or withdrawn.
  std::optional<Refusal> ask(Lock& lock, Want want);
  [[nodiscard]] bool has_grant_for(const Device& gpu, std::size_t bytes) const;
  [[nodiscard]] bool is_wanting() const noexcept { return want_.serial != 0; }
  void spend(const std::string& uuid, std::int64_t bytes);
  void take_in_hand(const Device& gpu, std::size_t bytes);
  void observe();
  TenantReport report();

  [[noreturn]] void stay_connected() noexcept;
  void converse(KeeperConnection& keeper);
  void obey(const Message& message);
  void receive(const Grant& grant);
  void answer_roll_call();
  void do_without_keeper(Clock::time_point until);
  void await_news(int socket);

  RunSettings settings_;
  std::filesystem::path directory_;
  std::uint64_t id_ = 0;
  Descriptor report_due_;

  // A survey of the GPUs may start the driver, and holders of `mutex_` may wait for that survey.
  std::mutex starting_;
  std::mutex mutex_;
  std::condition_variable changed_;
  GpuBytes unspent_grants_;
  GpuBytes spare_;  // Grants that no thread awaits, which a roll call takes back.
  Clock::time_point last_dealing_;
  std::map<std::thread::id, GpuBytes> in_hand_;  // Taken, and not to be seen yet.
  Want want_;
  std::uint64_t last_serial_ = 0;
  std::optional<Refusal> refusal_;
  GpuBytes ceilings_;

  Clock::time_point last_activity_ = Clock::now();
  Clock::time_point running_since_ = Clock::now();
  Clock::time_point next_task_;
  std::optional<Clock::time_point> idle_since_;
  Clock::time_point look_began_;
  std::string obstacle_;
  std::optional<Clock::time_point> obstacle_end_;
  GpuBytes context_;

  std::optional<Phase> move_;  // Leaving or returning.
  std::atomic<bool> is_commanded_{false};
  bool was_away_ = false;
  bool is_evicted_ = false;
  bool is_summoned_ = false;
  bool has_reported_ = false;
  bool has_lost_a_keeper_ = false;
  std::uint64_t grants_seen_ = 0;
  std::uint64_t evictions_seen_ = 0;
  std::uint64_t roll_calls_seen_ = 0;
};

}  // namespace vramp::detail
