#include "bench/ipc_bench.hpp"

#include <ipc_program_text.hpp>
#include <sched.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <iostream>
#include <map>
#include <sstream>
#include <utility>

#include "base/child.hpp"
#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "bench/rallies.hpp"
#include "bench/tools.hpp"
#include "device/relay.hpp"
#include "vramp/error.hpp"
#include "vramp/region.hpp"

namespace vramp::detail {
namespace {

/// Keeps this thread on one CPU until destruction, since the distance between two decides how fast
/// a cache line travels.
class OnOneCpu {
 public:
  explicit OnOneCpu(bool serves) {
    sched_getaffinity(0, sizeof before_, &before_);
    std::vector<std::size_t> allowed;
    for (std::size_t cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &before_)) allowed.push_back(cpu);
    }
    cpu_set_t one{};
    // Neither neighbours nor half the count apart, which are often one core.
    CPU_SET(serves ? allowed.back() : allowed[allowed.size() / 4], &one);
    sched_setaffinity(0, sizeof one, &one);
  }
  OnOneCpu(const OnOneCpu&) = delete;
  OnOneCpu& operator=(const OnOneCpu&) = delete;
  ~OnOneCpu() { sched_setaffinity(0, sizeof before_, &before_); }

 private:
  cpu_set_t before_{};
};

Latency latency_of(std::string name, std::vector<double> times) {
  std::ranges::sort(times);
  return {std::move(name), times[times.size() / 2], times[times.size() * 999 / 1000], times.back()};
}

std::int64_t resident_bytes(pid_t pid) {
  return static_cast<std::int64_t>(read_counter(text("/proc/{}/status", pid), "VmRSS:") * kKiB);
}

std::string prefix_for(pid_t server, const std::string& kind) {
  return text("bench/{}/{}/", server, kind);
}

class IpcBench {
 public:
  IpcBench(Device& device, const IpcBenchOptions& options)
      : device_(device), options_(options), partner_(partner_command()) {}

  IpcBenchReport run() {
    const std::size_t scale = options_.messages;
    if (device_.kind() == DeviceKind::cuda) {
      const Cases on_gpu{
          {"switches", "the bare context switches"}, {"small", "4 KiB"}, {"large", "256 MiB"}};
      compare("Device round trip, idle GPU", on_gpu, scale / 200);
      compare_in_python(scale / 400);
      Child busy(partner_command());
      busy.write("occupy - 0\n");
      busy.read_line(options_.deadline);
      compare("Device round trip, busy GPU", on_gpu, scale / 4000);
    }
    Cases on_host{{"cache-line", "a bare cache line"}, {"spinning", "64 bytes"}};
    if (!options_.peer_library.empty()) on_host.emplace_back("peer", options_.peer_library.stem());
    compare("Host round trip, spinning", on_host, scale / 2);
    compare("Barrier of two processes", {{"pthread-barrier", "pthread's"}, {"barrier", "vramp's"}},
            scale / 20);
    measure_growth();
    return report_;
  }

 private:
  using Cases = std::vector<std::pair<std::string, std::string>>;

  [[nodiscard]] std::vector<std::string> partner_command() const {
    return {this_command(), "bench",        "ipc",     "--partner",
            "--device",     device_.name(), "--peers", options_.peer_library};
  }

  std::unique_ptr<Rally> begin(const std::string& kind) {
    partner_.write(text("begin {} 0\n", kind));
    const Deadline deadline = options_.deadline.or_when([&] { return partner_.has_ended(); });
    auto rally = make_rally(
        kind, {prefix_for(getpid(), kind), true, &device_, options_.peer_library, deadline});
    partner_.read_line(options_.deadline);
    return rally;
  }

  void end() {
    partner_.write("end - 0\n");
    partner_.read_line(options_.deadline);
  }

  /// Appends to `times`, unless that is null.
  void play(const std::string& kind, Rally& rally, std::size_t rounds, std::vector<double>* times) {
    constexpr std::size_t kUntimed = 3;  // The partner wakes up meanwhile.
    partner_.write(text("play {} {}\n", kind, rounds + kUntimed));
    const OnOneCpu pinned(true);
    for (std::size_t round = 0; round < rounds + kUntimed; ++round) {
      const double seconds = seconds_for([&] { rally.play(); });
      if (times != nullptr && round >= kUntimed) times->push_back(seconds);
    }
    played_[kind] += rounds + kUntimed;
    partner_.read_line(options_.deadline);
  }

  /// The cases take turns, so that what changes over time affects all alike.
  void compare(std::string title, const Cases& cases, std::size_t rounds) {
    constexpr std::size_t kTurns = 10;
    const std::size_t each_turn = (rounds / kTurns) + 1;
    std::vector<std::unique_ptr<Rally>> rallies;
    std::vector<std::vector<double>> times(cases.size());
    for (std::size_t i = 0; i < cases.size(); ++i) {
      rallies.push_back(begin(cases[i].first));
      times[i].resize(each_turn * kTurns);  // So that its pages exist.
      times[i].clear();
      play(cases[i].first, *rallies[i], each_turn, nullptr);
    }
    for (std::size_t turn = 0; turn < kTurns * cases.size(); ++turn) {
      const std::size_t i = turn % cases.size();
      play(cases[i].first, *rallies[i], each_turn, &times[i]);
    }
    LatencyGroup group{std::move(title), {}};
    for (std::size_t i = 0; i < cases.size(); ++i) {
      rallies[i]->verify(std::exchange(played_[cases[i].first], 0));
      group.rows.push_back(latency_of(cases[i].second, std::move(times[i])));
    }
    report_.groups.push_back(std::move(group));
    end();
  }

  void compare_in_python(std::size_t rounds) {
    try {
      std::istringstream lines(Child({options_.python, "-c", kIpcProgramText, device_.name(),
                                      std::to_string(rounds + 1)})
                                   .finish(options_.deadline));
      LatencyGroup group{"Device round trip of 4 MiB from PyTorch", {}};
      for (std::string line; std::getline(lines, line);) {
        std::istringstream words(line);
        std::string name;
        words >> name;
        group.rows.push_back(latency_of(name, {std::istream_iterator<double>(words), {}}));
      }
      report_.groups.push_back(std::move(group));
    } catch (const Error& error) {
      if (error.code() == Errc::interrupted) throw;
      report_.pythons_trouble = error.what();
    }
  }

  void measure_growth() {
    const auto rally = begin("endurance");
    const auto in_use = [&] {
      const bool on_gpu = device_.kind() == DeviceKind::cuda;
      return std::pair(resident_bytes(getpid()) + resident_bytes(partner_.pid()),
                       on_gpu ? -static_cast<std::int64_t>(device_.memory().free) : 0);
    };
    play("endurance", *rally, 1000, nullptr);
    std::ignore = in_use();  // Asking takes some memory itself, the first time.
    const auto [host, device] = in_use();
    play("endurance", *rally, options_.messages, nullptr);
    report_.messages = options_.messages;
    report_.host_growth = in_use().first - host;
    report_.device_growth = in_use().second - device;
    rally->verify(played_["endurance"]);
    end();
  }

  Device& device_;
  const IpcBenchOptions& options_;
  Child partner_;
  std::map<std::string, std::size_t> played_;
  IpcBenchReport report_;
};

/// Kernels of about a millisecond, with another always queued.
[[noreturn]] void occupy(Device& gpu) {
  const Region words = Region::create(gpu, 4 * kKiB);
  const Stream stream(gpu);
  std::cout << "ok" << std::endl;  // NOLINT(performance-avoid-endl): it has to be flushed.
  for (;; stream.synchronize()) {
    for (int kernel = 0; kernel < 100; ++kernel)
      relay(stream, words.data(), words.data(), 4 * kKiB, 40'000);
  }
}

}  // namespace

IpcBenchReport run_ipc_bench(Device& device, const IpcBenchOptions& options) {
  return IpcBench(device, options).run();
}

void serve_ipc_bench(Device& device, const IpcBenchOptions& options) {
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  std::map<std::string, std::unique_ptr<Rally>> rallies;
  std::string verb;
  std::string kind;
  for (std::size_t rounds = 0; std::cin >> verb >> kind >> rounds; std::cout << "ok\n"
                                                                             << std::flush) {
    if (verb == "occupy") occupy(device);
    if (verb == "end") rallies.clear();
    if (verb == "begin")
      rallies[kind] =
          make_rally(kind, {prefix_for(getppid(), kind), false, &device, options.peer_library, {}});
    if (verb != "play") continue;
    const OnOneCpu pinned(false);
    for (Rally& rally = *rallies.at(kind); rounds > 0; --rounds) rally.play();
  }
}

}  // namespace vramp::detail
