#include "agent/auto_suspender.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "agent/agent.hpp"
#include "agent/suspender.hpp"
#include "agent/tenant.hpp"
#include "agent/visible_memory.hpp"
#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/checkpoint_driver.hpp"
#include "program/program.hpp"
#include "protocol/room.hpp"
#include "suspend/drive.hpp"
#include "suspend/locks.hpp"
#include "suspend/obstacles.hpp"
#include "suspend/process_files.hpp"
#include "suspend/usage_elsewhere.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {
namespace {

using namespace std::chrono_literals;

std::string first_sentence(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, std::min(message.find(".\n"), message.size() - 1));
}

/// Trying again soon would not help, and each try may evict a neighbour.
bool is_about_a_file(const std::exception& failure) {
  const auto* const error = dynamic_cast<const Error*>(&failure);
  return error != nullptr &&
         (error->code() == Errc::file_changed || error->code() == Errc::invalid_file);
}

/// Since the process last ran.
struct FailedWakes {
  std::optional<Deadline::Clock::time_point> since;
  bool is_told = false;
};

class AutoSuspender {
 public:
  explicit AutoSuspender(Tenant& tenant) : tenant_(tenant), settings_(tenant.settings()) {}

  void do_next_task() {
    const Tenant::Task task = tenant_.next_task();
    std::string trouble;
    std::chrono::milliseconds pause = 0ms;
    try {
      if (task == Tenant::Task::check_if_idle) check_if_idle();
      if (task == Tenant::Task::leave) leave();
      if (task == Tenant::Task::come_back) come_back();
    } catch (const std::exception& error) {
      trouble = first_sentence(error);
      log(trouble);
      pause = is_about_a_file(error) ? 5s : 500ms;
      if (task == Tenant::Task::come_back) report_failed_wake(error);
    }
    if (state().stage == Stage::running) failed_wakes_ = {};
    if (task == Tenant::Task::check_if_idle && !trouble.empty())
      tenant_.record_idle_check(true, trouble);
    if (task == Tenant::Task::leave) tenant_.end_leaving(trouble);
    if (task == Tenant::Task::come_back) tenant_.end_returning(pause);
  }

 private:
  /// The program's calls wait meanwhile, so its user is told once of a failure that lasts.
  void report_failed_wake(const std::exception& error) {
    const auto now = Deadline::Clock::now();
    const auto since = failed_wakes_.since.value_or(now);
    failed_wakes_.since = since;
    if (is_about_a_file(error) || now - since >= 5s) tell_why_not_waking(error.what());
  }

  void tell_why_not_waking(std::string_view cause) {
    if (!std::exchange(failed_wakes_.is_told, true))
      std::fputs(text("vramp: process {} cannot wake: {}\n", getpid(), cause).c_str(), stderr);
  }

  /// False if a command or another tool has the process.
  bool is_free_to_move(const AgentClaim& claim) {
    const Stage stage = state().stage;
    if (!claim.is_held() || (stage != Stage::running && stage != Stage::partly_parked) ||
        driver_process_state(getpid()) != static_cast<std::uint32_t>(ProcessState::running))
      return false;
    if (stage == Stage::running) refuse_ties_to_peers(ProcessHandle(getpid()));
    return true;
  }

  /// False if `step` gives up waiting, which means that the process is in use after all.
  template <class Step>
  static bool unless_busy(Step step) {
    try {
      step();
      return true;
    } catch (const Error& error) {
      if (error.code() != Errc::timed_out && error.code() != Errc::interrupted) throw;
      return false;
    }
  }

  void check_if_idle() {
    const AgentClaim claim;
    tenant_.record_idle_check(is_free_to_move(claim) && unless_busy([&] {
                                suspender_.require_quiet(Deadline::after(5ms),
                                                         settings_.keep_context);
                              }),
                              "");
  }

  /// The keeper drives the process's group until all of it is parked, or partly so. A member that
  /// is wholly parked then goes on alone.
  void leave() {
    auto order = tenant_.next_order(false);
    const AgentClaim claim;
    if (!is_free_to_move(claim)) return;
    const bool is_preempted = order && order->preempts;
    must_leave_ = is_preempted || (is_away(state().stage) && is_wanted_back());
    for (; order && obey(*order); order = tenant_.next_order(is_preempted)) {
      tenant_.note_order_done(*order);
      const Stage stage = state().stage;
      if (stage == Stage::parked && !settings_.keep_context && !should_turn_back())
        unless_busy([&] {
          suspender_.unshare(
              Deadline().or_when([this] { return should_turn_back() || is_claim_awaited(); }));
          run_operation(Operation::sleep, Stage::checkpointed);
        });
      if (stage == Stage::running || is_away(stage)) return;
    }
  }

  /// False if the process is in use after all, or the order is left over from another eviction.
  bool obey(const Eviction& order) {
    const auto* const row = find_transition(Operation::sleep, order.step, state().stage);
    if (row == nullptr) return false;
    if (is_away(row->to)) return unless_busy([&] { park(*row, order.may_stay); });
    if (order.preempts) account()->begin_draining();
    // A capture that needs more room cannot end while the keeper waits for this step.
    const Deadline deadline =
        Deadline::after(order.preempts ? std::chrono::milliseconds(settings_.timeout_ms) : 50ms)
            .or_when([] { return account()->has_urgent_want(); });
    const AgentRequest request{.step = order.step,
                               .keeps_context = settings_.keep_context,
                               .meeting = order.preempts ? order.meeting : 0};
    if (!unless_busy([&] { suspender_.take(request, deadline); })) return false;
    if (order.step == Step::release || order.preempts) return true;
    if (!tenant_.is_still_idle()) return false;
    account()->begin_leaving();
    return true;
  }

  void come_back() {
    const Suspender::Summary summary = suspender_.summary();
    Want want{.resumes = true};
    for (const auto& [gpu, held] : held_bytes())
      want.bytes[gpu->uuid()] = static_cast<std::int64_t>(held.evacuated);
    if (summary.state.stage == Stage::checkpointed) {
      want.minimum_to_start = without_margin(summary.restore_needs);
      add_to(want.bytes, want.minimum_to_start);
      for (const auto& [uuid, bytes] : want.minimum_to_start) want.margin[uuid] = kRestoreMargin;
    }
    if (want.bytes.empty()) want.bytes["none"] = 0;
    if (!tenant_.await_return(std::move(want))) return;
    const AgentClaim claim;
    if (!claim.is_held()) throw Error(Errc::refused, "agent", "a command has this process");
    if (state().wake == WakeRule::on_call) run_operation(Operation::wake, Stage::running);
  }

  void run_operation(Operation operation, Stage goal) {
    Coordinator coordinator(operation, goal, std::array{state()});
    StepLocks locks;
    drive(coordinator, [&](const Coordinator::Order& order) { take(*order.transition, locks); });
  }

  void take(const Transition& row, StepLocks& locks) {
    if (row.step == Step::checkpoint) {
      checkpoint(row, locks);
    } else {
      std::set<std::string> gpus;
      for (const auto& [uuid, bytes] : suspender_.summary().restore_needs) gpus.insert(uuid);
      // The lock's holder may be stopped. Giving up would cost this process its room.
      while (!unless_busy([&] { locks.hold(row.locks, {}, gpus, Deadline::after(15s)); }))
        tell_why_not_waking("it is still waiting for another command on its GPU.");
      if (row.step == Step::restore) {
        restore();
      } else {
        suspender_.take({row.step}, Deadline().or_when(is_claim_awaited));
      }
    }
  }

  [[nodiscard]] bool is_wanted_back() const {
    return gate_has_waiters() || tenant_.is_asked_to_wake();
  }

  [[nodiscard]] bool should_turn_back() const { return !must_leave_ && is_wanted_back(); }

  /// A call that arrives does not wait for other processes' suspensions too. A claim that never
  /// comes is an error, and not a sign that this process is busy.
  void claim_host(const Transition& row, StepLocks& locks, std::uint64_t bytes) const {
    try {
      locks.hold(row.locks, {getpid(), bytes}, {},
                 Deadline::after(5min).or_when([this] { return should_turn_back(); }));
    } catch (const Error& error) {
      if (error.code() != Errc::timed_out) throw;
      throw Error(Errc::refused, "host", "other suspensions have claimed the host's free memory");
    }
  }

  /// A process that cannot free enough in any other way leaves whole, whatever the order was.
  void park(const Transition& row, const GpuBytes& may_stay) {
    const bool was_away = is_away(row.from);
    account()->begin_leaving();
    if (!was_away) answer_queries_while_away();
    Suspender::Selection selection;
    if (row.step == Step::park_part) selection = suspender_.select(may_stay, {});
    const Step step = selection.is_enough ? row.step : Step::save_and_evacuate;
    if (step == Step::save_and_evacuate) {
      require_readable_room();
      selection = suspender_.select(std::nullopt, {});
    }
    const Tenant::SaveFolders save_folders = settings_.folder.empty()
                                                 ? tenant_.save_folders(selection.copy_bytes)
                                                 : Tenant::SaveFolders{settings_.folder, ""};
    StepLocks locks;
    claim_host(row, locks, save_folders.preferred.empty() ? selection.copy_bytes : 0);
    try {
      suspender_.save_and_evacuate({step, 0, save_folders.preferred, settings_.keep_copy},
                                   save_folders.if_memory_is_short,
                                   [] { account()->schedule_report(); });
    } catch (...) {
      // The rest of its group runs again.
      if (!was_away && is_away(state().stage)) tenant_.request_wake();
      throw;
    }
  }

  /// A restore without room is fatal, so the room has to be readable before a checkpoint.
  void require_readable_room() const {
    if (settings_.keep_context) return;
    const std::vector<GpuUsage> usage = read_gpu_usage();
    for (const Device* gpu : gpus_in_use()) require_readable(gpu->uuid(), usage);
  }

  void checkpoint(const Transition& row, StepLocks& locks) {
    const ProcessHandle self(getpid());
    self.require_spare_descriptors(kRestoreDescriptors);
    Footprint footprint = Footprint::measure(self, read_gpu_usage(), {});
    for (Footprint::OnGpu& gpu : footprint.gpus) gpu.margin_limit = kRestoreMargin;
    claim_host(row, locks, footprint.gpus.empty() ? kLargeContext : footprint.gpu_bytes());
    require_host_room(getpid(), footprint.gpu_bytes());
    // Only a command reads the file, and one that does not find it makes an estimate.
    failure_of([&] { ProcessFiles(directory().footprints()).save(self, footprint); });
    suspender_.take(
        {.step = Step::checkpoint, .timeout_ms = settings_.timeout_ms, .footprint = footprint}, {});
  }

  /// The keeper's grant is not enough: programs that do not ask it may have taken the room since.
  void restore() {
    const ProcessHandle self(getpid());
    const BytesByUuid needs = suspender_.summary().restore_needs;
    self.require_spare_descriptors(kRestoreDescriptors);
    require_room(needs, present_usage());
    suspender_.take({Step::restore}, {});
    account()->spend(without_margin(needs));
    failure_of([&] { ProcessFiles(directory().footprints()).remove(self); });
  }

  MemberState state() { return suspender_.summary().state; }

  /// A checkpointed process cannot ask NVML, and the keeper is quicker than a helper.
  static std::vector<GpuUsage> present_usage() {
    std::vector<GpuUsage> usage;
    failure_of([&] {
      const auto survey =
          survey_room(StartKeeper::if_bundles_are_named, Deadline::after(std::chrono::seconds(2)));
      for (const auto& [uuid, free] : survey ? survey->overview.free : GpuBytes())
        usage.push_back({uuid, {.free = static_cast<std::uint64_t>(free)}, {}});
    });
    return usage.empty() ? read_gpu_usage_elsewhere({}) : usage;
  }

  static KeeperDirectory directory() { return KeeperDirectory::create(keeper_directory_setting()); }

  Tenant& tenant_;
  FailedWakes failed_wakes_;
  // The keeper has ordered this eviction in spite of the process's calls.
  bool must_leave_ = false;
  const RunSettings& settings_;
  Suspender& suspender_ = Suspender::of_this_process();
};

}  // namespace

void run_auto_suspender(Tenant& tenant) noexcept {
  exempt_this_thread();
  for (AutoSuspender suspender(tenant);;) failure_of([&] { suspender.do_next_task(); });
}

}  // namespace vramp::detail
