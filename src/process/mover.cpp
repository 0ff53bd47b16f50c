#include "process/mover.hpp"

#include <unistd.h>

#include <algorithm>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/checkpoint_driver.hpp"
#include "device/interception.hpp"
#include "process/agent.hpp"
#include "process/footprint.hpp"
#include "process/obstacles.hpp"
#include "process/process_files.hpp"
#include "process/suspender.hpp"
#include "process/tenant.hpp"
#include "process/turns.hpp"
#include "process/usage_elsewhere.hpp"
#include "protocol/room.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {
namespace {

std::string first_sentence(const std::exception& error) {
  const std::string message = error.what();
  return message.substr(0, std::min(message.find(".\n"), message.size() - 1));
}

class Mover {
 public:
  explicit Mover(Tenant& tenant) : tenant_(tenant), settings_(tenant.settings()) {}

  void do_next_task() {
    const Tenant::Task task = tenant_.next_task();
    std::string trouble;
    try {
      if (task == Tenant::Task::look_for_work) look_for_work();
      if (task == Tenant::Task::leave) leave();
      if (task == Tenant::Task::come_back) come_back();
    } catch (const std::exception& error) {
      trouble = first_sentence(error);
      log(trouble);
    }
    if (task == Tenant::Task::look_for_work && !trouble.empty()) tenant_.note_look(true, trouble);
    if (task == Tenant::Task::leave) tenant_.end_leaving(trouble);
    if (task == Tenant::Task::come_back) tenant_.end_returning(!trouble.empty());
  }

 private:
  /// False if the process is in use after all, or a command or another tool has it.
  template <class Step>
  bool while_quiet(const AgentClaim& claim, Step step) {
    if (!claim.is_held() || suspender_.whereabouts().stage != Stage::running ||
        driver_process_state(getpid()) != static_cast<std::uint32_t>(ProcessState::running))
      return false;
    refuse_ties_to_peers(ProcessHandle(getpid()));
    try {
      return step();
    } catch (const Error& error) {
      if (error.code() != Errc::timed_out) throw;
      return false;
    }
  }

  void look_for_work() {
    tenant_.note_look(
        while_quiet(AgentClaim(),
                    [&] {
                      suspender_.require_quiet(Deadline::after(std::chrono::milliseconds(5)));
                      return true;
                    }),
        "");
  }

  void leave() {
    const AgentClaim claim;
    const bool is_held = while_quiet(claim, [&] {
      suspender_.hold_for_sleep(Deadline::after(std::chrono::milliseconds(50)));
      return tenant_.is_still_idle();
    });
    if (!is_held) return;
    prepare_answers();
    answer_queries_at_gate();
    // What the driver holds cannot be asked afterwards, and a restore without that room is fatal.
    if (settings_.keep_context == 0) {
      const std::vector<GpuUsage> usage = read_gpu_usage();
      for (const Device* gpu : gpus_in_use()) require_readable(gpu->uuid(), usage);
    }
    const Tenant::Places places =
        settings_.folder.empty() ? tenant_.places() : Tenant::Places{settings_.folder, ""};
    const auto depart = [&](const std::string& folder) {
      suspender_.fall_asleep({Step::save, 0, folder, settings_.keep_copy},
                             [&] { tenant_.schedule_report(); });
    };
    try {
      depart(places.first);
    } catch (const OutOfMemory&) {
      if (places.if_memory_is_short.empty()) throw;
      depart(places.if_memory_is_short);
    }
    if (settings_.keep_context == 0) checkpoint();
  }

  void checkpoint() {
    const ProcessHandle self(getpid());
    std::vector<GpuUsage> usage = read_gpu_usage();
    Footprint footprint = Footprint::measure(self, usage, {});
    // Restoring requires the full safety margin.
    for (Footprint::OnGpu& gpu : footprint.gpus) gpu.margin_limit = UINT64_MAX;
    require_host_room(getpid(), footprint.gpu_bytes());
    failure_of([&] { ProcessFiles(directory().footprints()).save(self, footprint); });

    std::erase_if(usage, [&](const GpuUsage& gpu) {
      return !gpu.bytes_by_process.contains(getpid()) &&
             std::ranges::none_of(gpus_in_use(),
                                  [&](const Device* active) { return active->uuid() == gpu.uuid; });
    });
    knows_its_needs_ = false;
    suspender_.take({Step::checkpoint, settings_.timeout_ms}, {});
    // Where NVML does not list the process, only now is there an estimate.

    with_margin_ =
        room_needed(std::array{Checkpointed{footprint, self.private_bytes()}}, {}, usage);
    context_.clear();
    for (const auto& [uuid, bytes] : with_margin_)
      context_[uuid] = static_cast<std::int64_t>(bytes - std::min(bytes, kRestoreMargin));
    knows_its_needs_ = true;
    tenant_.note_context(context_);
  }

  void come_back() {
    Want want{.resumes = 1};
    for (const auto& [gpu, held] : held_bytes())
      want.bytes[gpu->uuid()] = static_cast<std::int64_t>(held.evacuated);
    if (suspender_.whereabouts().stage == Stage::checkpointed) {
      want.first = context_;
      add_to(want.bytes, context_);
      for (const auto& [uuid, bytes] : context_) want.margin[uuid] = kRestoreMargin;
    }
    if (want.bytes.empty()) want.bytes["none"] = 0;
    if (!tenant_.await_return(std::move(want))) return;
    const AgentClaim claim;
    if (!claim.is_held()) throw Error(Errc::refused, "agent", "a command has this process");
    if (!suspender_.whereabouts().is_asleep) return;
    if (suspender_.whereabouts().stage == Stage::checkpointed) restore();
    suspender_.take({Step::wake}, {});
    suspender_.take({Step::release}, {});
  }

  /// The keeper's grant is not enough: programs that do not ask it may have taken the room since.
  void restore() {
    if (!knows_its_needs_)
      throw Error(Errc::refused, "agent", "only `vramp resume` can restore it");
    std::optional<Turns> turns;
    failure_of([&] { turns.emplace(directory()); });
    for (const auto& on_gpu : with_margin_) {
      if (turns) turns->take_gpu(on_gpu.first, {});
    }
    const ProcessHandle self(getpid());
    self.require_spare_descriptors(64);
    require_room(with_margin_, present_usage());
    suspender_.take({Step::restore}, {});
    tenant_.note_restored(context_);
    failure_of([&] { ProcessFiles(directory().footprints()).remove(self); });
  }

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
  const RunSettings& settings_;
  Suspender& suspender_ = Suspender::of_this_process();

  BytesByUuid with_margin_;  // Both of the driver's share.
  GpuBytes context_;
  bool knows_its_needs_ = false;
};

}  // namespace

void move_as_told(Tenant& tenant) noexcept {
  exempt_this_thread();
  for (Mover mover(tenant);;) failure_of([&] { mover.do_next_task(); });
}

}  // namespace vramp::detail
