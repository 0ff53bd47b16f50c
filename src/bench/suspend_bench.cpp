#include "bench/suspend_bench.hpp"

#include <suspended_program_text.hpp>

#include <algorithm>
#include <sstream>

#include "base/child.hpp"
#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bench/limits.hpp"
#include "bench/tools.hpp"
#include "suspend/agent_link.hpp"
#include "vramp/error.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {
namespace {

/// suspended_program.py, running.
class Subject {
 public:
  Subject(const std::vector<std::string>& command, Deadline deadline)
      : child_(command), deadline_(std::move(deadline)) {}

  std::uint64_t await_weights() {
    const std::uint64_t bytes = std::stoull(child_.read_line(deadline_));
    digest_ = ask("digest");
    return bytes;
  }

  std::string ask(const std::string& question) {
    child_.write(question + '\n');
    return child_.read_line(deadline_);
  }

  Cycle cycle_by_driver() {
    const Process process(child_.pid());
    const double suspend = seconds_for([&] {
      process.lock();
      process.checkpoint();
    });
    return verified({suspend, seconds_for([&] {
                       process.restore();
                       process.unlock();
                     })});
  }

  Cycle cycle_by_commands(const std::string& option) {
    const auto timed = [&](const char* verb, const std::string& extra) {
      std::vector<std::string> command{this_command(), verb, std::to_string(child_.pid())};
      if (!extra.empty()) command.push_back(extra);
      return seconds_for([&] { Child(command).finish(deadline_); });
    };
    const double suspend = timed("suspend", option);
    return verified({suspend, timed("resume", "")});
  }

  Cycle median_cycle(const std::string& option, int runs) {
    std::vector<double> suspends;
    std::vector<double> resumes;
    for (int run = 0; run < runs; ++run) {
      const Cycle cycle = cycle_by_commands(option);
      suspends.push_back(cycle.suspend);
      resumes.push_back(cycle.resume);
    }
    return {median(suspends), median(resumes)};
  }

  /// It waits until the last resume has returned the host's memory.
  std::uint64_t copied_bytes() {
    auto agent = AgentLink::open(ProcessHandle(child_.pid()));
    if (!agent) throw Error(Errc::refused, "bench", "the process under `vramp run` has no agent");
    agent->ask({Step::claim}, deadline_);
    return agent->status().copied_bytes;
  }

 private:
  Cycle verified(Cycle cycle) {
    if (ask("digest") == digest_) return cycle;
    throw Error(Errc::device_failure, "bench", "the process's memory differs after a resume");
  }

  Child child_;
  Deadline deadline_;
  std::string digest_;
};

/// The two take turns, so that what changes over time affects both alike. Other loads on the CPU
/// only ever add time, so the lower decile stands for each.
ForwardPass compare_forward_passes(Subject& plain, Subject& preloaded, int batch, int tokens) {
  const std::string question = text("forward {} {}", batch, tokens);
  std::vector<double> plains;
  std::vector<double> preloadeds;
  for (int round = 0; round < 60; ++round) {
    plains.push_back(std::stod(plain.ask(question)));
    preloadeds.push_back(std::stod(preloaded.ask(question)));
  }
  std::sort(plains.begin(), plains.end());
  std::sort(preloadeds.begin(), preloadeds.end());
  return {batch, tokens, plains[plains.size() / 10], preloadeds[preloadeds.size() / 10]};
}

/// Two processes are on the GPU at once.
std::uint64_t weights_that_fit(Device& gpu) {
  const std::uint64_t each = gpu.memory().free / 2;
  return std::min({32 * kGiB, each - std::min(each, 2 * kGiB), host_memory().available / 2});
}

}  // namespace

SuspendBenchReport run_suspend_bench(Device& gpu, const SuspendBenchOptions& options) {
  if (gpu.kind() != DeviceKind::cuda)
    throw Error(Errc::no_device, gpu.name(), "only a process on a GPU can be suspended",
                "See `vramp doctor`.");
  SuspendBenchReport report;
  report.link_rate = measure_link_rate(gpu, Direction::upload);
  std::vector<std::string> command{
      options.python, "-c", kSuspendedProgramText, gpu.name(),
      std::to_string(options.bytes > 0 ? options.bytes : weights_that_fit(gpu))};
  Subject plain(command, options.deadline);
  command.insert(command.begin(), {this_command(), "run", "--"});
  Subject preloaded(command, options.deadline);
  plain.await_weights();
  report.weight_bytes = preloaded.await_weights();

  report.first = preloaded.cycle_by_commands("");
  report.again = preloaded.median_cycle("", options.runs);
  report.keeping_context = preloaded.median_cycle("--keep-context", options.runs);
  preloaded.cycle_by_commands("--keep-copy");
  report.keeping_copy = preloaded.median_cycle("--keep-copy", options.runs);
  preloaded.cycle_by_commands("");
  report.copied_bytes = preloaded.copied_bytes();
  report.driver_first = plain.cycle_by_driver();
  report.driver_again = plain.cycle_by_driver();

  report.forward_passes = {compare_forward_passes(plain, preloaded, 32, 512),
                           compare_forward_passes(plain, preloaded, 1, 16)};
  std::istringstream(preloaded.ask("launch")) >> report.launch_seconds >>
      report.added_launch_seconds;
  return report;
}

}  // namespace vramp::detail
