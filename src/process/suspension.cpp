#include "vramp/suspension.hpp"

#include <unistd.h>

#include <algorithm>
#include <set>
#include <thread>

#include "base/failure.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/text.hpp"
#include "device/discovery.hpp"
#include "process/family.hpp"
#include "process/footprint.hpp"
#include "vramp/error.hpp"

// The state is all in the driver and in the footprints, so whoever comes after a kill can go on.

namespace vramp {
namespace detail {
namespace {

using Clock = Deadline::Clock;

std::chrono::milliseconds since(Clock::time_point start) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(Clock::now() - start);
}

class Transaction {
 public:
  Transaction(pid_t pid, Deadline deadline)
      : deadline_(std::move(deadline)),
        directory_(KeeperDirectory::create(keeper_directory_setting())),
        turns_(directory_) {
    if (pid == getpid())
      throw Error(Errc::invalid_argument, std::to_string(pid), "that is the calling process",
                  "Call it from another.");
    family_ = cuda_family(pid, &turns_, deadline_);
    for (const auto& [process, state] : family_) {
      report_.pids.push_back(process.pid());
      if (state <= ProcessState::checkpointed) continue;
      throw Error(
          Errc::refused, std::to_string(process.pid()),
          text("the driver gives the state of process {} as {}", process.pid(), to_string(state)));
    }
  }

  SuspensionReport suspend(std::chrono::milliseconds timeout) {
    const std::vector<Member> before = family_;
    Turns gpus(directory_);
    try {
      const auto start = Clock::now();
      advance(ProcessState::running, ProcessState::locked, [&](const Process& process) {
        deadline_.check("the processes to be locked");
        process.lock(timeout - since(start));
      });
      prepare_checkpoints(gpus);
      advance(ProcessState::locked, ProcessState::checkpointed, [&](const Process& process) {
        deadline_.check("the checkpoint");
        process.checkpoint();
      });
    } catch (Error& error) {
      if (!roll_back(before)) error.add_context("part of it stays suspended until it is resumed");
      throw;
    } catch (...) {
      roll_back(before);
      throw;
    }
    return report_;
  }

  SuspensionReport resume(std::chrono::milliseconds wait) {
    for (const auto start = Clock::now();;
         std::this_thread::sleep_for(std::chrono::milliseconds(50))) {
      deadline_.check("room on the GPU");
      try {
        Turns gpus(directory_);
        restore_all(gpus);
        break;
      } catch (const OutOfMemory&) {
        if (since(start) >= wait) throw;
      }
    }
    advance(ProcessState::locked, ProcessState::running,
            [](const Process& process) { process.unlock(); });
    return report_;
  }

 private:
  /// One phase. A member that has exited is no reason to hold up the others.
  template <class Step>
  void advance(ProcessState from, ProcessState to, Step step) {
    for (auto& [process, state] : family_) {
      if (state != from) continue;
      try {
        step(process);
      } catch (const Error& error) {
        if (error.code() != Errc::not_found || family_.size() == 1) throw;
      }
      state = to;
      report_.changed = true;
    }
  }

  /// They are locked, so what this finds stays true. The GPUs' turns keep the room for a roll-back.
  void prepare_checkpoints(Turns& gpus) {
    const std::vector<GpuUsage> usage = read_gpu_usage();
    std::set<std::string> uuids;
    for (const auto& [process, state] : family_) {
      if (state != ProcessState::locked) continue;
      const ProcessHandle& handle = process.handle();
      if (handle.shares_gpu_memory()) {
        throw Error(Errc::refused, std::to_string(process.pid()),
                    text("process {} is attached to a resident bundle, or loading one, and the "
                         "driver could never restore it",
                         process.pid()),
                    "Have it let go of the bundle first.");
      }
      const Footprint footprint = Footprint::measure(handle, usage);
      report_.bytes += footprint.gpu_bytes();
      require_host_room(process.pid());
      save_footprint(directory_, handle, footprint);
      for (const Footprint::OnGpu& gpu : footprint.gpus) uuids.insert(gpu.uuid);
    }
    for (const std::string& uuid : uuids) gpus.take_gpu(uuid, deadline_);
  }

  void require_host_room(pid_t pid) const {
    const std::uint64_t free = host_memory("/", std::to_string(pid)).available;
    if (report_.bytes <= free) return;
    throw OutOfMemory("host", report_.bytes, free, Limit::device,
                      text("it needs {} of host memory and {} is free", human_bytes(report_.bytes),
                           human_bytes(free)),
                      "Nothing was moved.");
  }

  /// Takes those that this call has changed back to where they were, as far as that is safe.
  /// Returns whether that was all of them.
  bool roll_back(const std::vector<Member>& before) noexcept {
    bool whole = true;
    for (std::size_t i = 0; i < family_.size(); ++i) {
      const auto& [process, state] = family_[i];
      const auto failure = failure_of([&, &process = process, state = state] {
        if (state == before[i].state) return;
        if (state == ProcessState::checkpointed) {
          require_room(std::array{checkpointed(process)});
          process.restore();
        }
        remove_footprint(directory_, process.handle());
        if (before[i].state == ProcessState::running) process.unlock();
      });
      whole = whole && (!failure || !process.handle().alive());
    }
    return whole;
  }

  [[nodiscard]] Checkpointed checkpointed(const Process& process) const {
    return {load_footprint(directory_, process.handle()), process.handle().private_bytes()};
  }

  void restore_all(Turns& gpus) {
    std::vector<Checkpointed> waiting;
    for (const auto& [process, state] : family_) {
      if (state == ProcessState::checkpointed && process.handle().alive())
        waiting.push_back(checkpointed(process));
    }
    if (!waiting.empty()) {
      for (const auto& [uuid, bytes] : room_needed(waiting, read_gpu_usage()))
        gpus.take_gpu(uuid, deadline_);
      require_room(waiting);
    }
    for (const Checkpointed& one : waiting) report_.bytes += one.footprint.gpu_bytes();
    advance(ProcessState::checkpointed, ProcessState::locked, [&](const Process& process) {
      process.restore();
      remove_footprint(directory_, process.handle());
    });
  }

  static void require_room(std::span<const Checkpointed> waiting) {
    const std::vector<GpuUsage> usage = read_gpu_usage();
    for (const auto& [uuid, bytes] : room_needed(waiting, usage)) {
      const auto gpu =
          std::find_if(usage.begin(), usage.end(),
                       [&, &uuid = uuid](const GpuUsage& one) { return one.uuid == uuid; });
      const std::uint64_t free = gpu != usage.end() ? gpu->memory.free : 0;
      if (bytes <= free) continue;
      const std::string name = local_device_name(uuid);
      throw OutOfMemory(
          name, bytes, free, Limit::device,
          text("it needs {} on {} and {} is free", human_bytes(bytes), name, human_bytes(free)),
          text("It is still suspended, and nothing is lost. Free {}, or retry with --wait 60s.",
               human_bytes(bytes - free)));
    }
  }

  Deadline deadline_;
  KeeperDirectory directory_;
  Turns turns_;
  std::vector<Member> family_;
  SuspensionReport report_;
};

template <class Run>
SuspensionReport naming_the_process(std::string_view action, pid_t pid, Run run) {
  try {
    return run();
  } catch (Error& error) {
    error.add_context(text("cannot {} process {}", action, pid));
    throw;
  }
}

}  // namespace
}  // namespace detail

SuspensionReport suspend(pid_t pid, const SuspendOptions& options) {
  return detail::naming_the_process("suspend", pid, [&] {
    return detail::Transaction(pid, options.deadline).suspend(options.timeout);
  });
}

SuspensionReport resume(pid_t pid, const ResumeOptions& options) {
  return detail::naming_the_process("resume", pid, [&] {
    return detail::Transaction(pid, options.deadline).resume(options.wait);
  });
}

ProcessState process_state(pid_t pid) {
  ProcessState furthest = ProcessState::running;
  for (const detail::Member& member : detail::cuda_family(pid, nullptr, {}))
    furthest = std::max(furthest, member.state);
  return furthest;
}

}  // namespace vramp
