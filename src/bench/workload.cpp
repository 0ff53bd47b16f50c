#include "bench/workload.hpp"

#include <training_step_text.hpp>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>
#include <sstream>
#include <utility>

#include "base/failure.hpp"
#include "bench/tools.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

Workload random_workload(const Churn& churn) {
  constexpr std::size_t kSteps = 50'000;  // Too many for a branch predictor to learn.
  std::mt19937 random(churn.seed);
  std::uniform_real_distribution<double> exponent(8, std::log2(static_cast<double>(churn.largest)));
  const auto size = [&] { return static_cast<std::uint32_t>(std::exp2(exponent(random))); };
  const auto replace = [&](std::vector<Workload::Call>& calls, std::size_t among) {
    const auto block = static_cast<std::uint32_t>(random() % among);
    calls.push_back({block, 0});
    calls.push_back({block, size()});
  };

  // Blocks are numbered in no relation to their addresses.
  std::vector<std::uint32_t> order(churn.live);
  std::iota(order.begin(), order.end(), 0);
  std::shuffle(order.begin(), order.end(), random);
  Workload workload{.setup = {}, .steps = {}, .blocks = churn.live};
  for (const std::uint32_t block : order) workload.setup.push_back({block, size()});
  for (std::size_t i = 0; i < churn.live; ++i) replace(workload.setup, churn.live);
  for (std::size_t i = 0; i < std::max(kSteps, churn.in_use); ++i)
    replace(workload.steps, churn.in_use);
  return workload;
}

Workload training_step(std::size_t divisor) {
  Workload workload;
  std::istringstream lines(kTrainingStepText);
  for (std::vector<Workload::Call>* calls : {&workload.setup, &workload.steps}) {
    std::string line;
    std::getline(lines, line);
    std::istringstream numbers(line);
    for (std::int64_t number = 0; numbers >> number;) {
      if (number < 0) {
        calls->push_back({static_cast<std::uint32_t>(-number - 1), 0});
      } else {
        const std::size_t bytes =
            std::max<std::size_t>(1, static_cast<std::size_t>(number) / divisor);
        calls->push_back(
            {static_cast<std::uint32_t>(workload.blocks++), static_cast<std::uint32_t>(bytes)});
      }
    }
  }
  return workload;
}

Replay::Replay(const Workload& workload, Contender& contender)
    : workload_(workload), contender_(contender), live_(workload.blocks) {
  run(workload.setup);
  run_steps();
}

Replay::~Replay() {
  failure_of([&] {
    for (const auto& [address, bytes] : live_) {
      if (address != nullptr) contender_.free(address, bytes);
    }
  });
}

void Replay::run(std::span<const Workload::Call> calls) {
  for (const auto& [block, bytes] : calls) {
    Live& live = live_[block];
    if (bytes > 0) {
      live = {contender_.allocate(bytes), bytes};
    } else {
      contender_.free(std::exchange(live.address, nullptr), live.bytes);
    }
  }
}

double Replay::seconds_per_pair() {
  std::vector<double> rounds;
  while (rounds.size() < 3 || std::accumulate(rounds.begin(), rounds.end(), 0.0) < 0.3) {
    rounds.push_back(seconds_for([&] { run_steps(); }));
  }
  verify();
  return 2 * median(rounds) / static_cast<double>(workload_.steps.size());
}

void Replay::verify() const {
  std::vector<std::pair<std::uintptr_t, std::size_t>> blocks;
  for (const auto& [address, bytes] : live_) {
    if (address != nullptr) blocks.emplace_back(reinterpret_cast<std::uintptr_t>(address), bytes);
  }
  std::sort(blocks.begin(), blocks.end());
  std::uintptr_t end = 0;
  for (const auto& [address, bytes] : blocks) {
    if (address < end || address % 256 != 0)
      throw Error(Errc::device_failure, "", "live blocks overlap, or are not aligned");
    end = address + bytes;
  }
}

}  // namespace vramp::detail
