#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "bench/load_bench.hpp"

namespace vramp::detail {

struct AllocBenchOptions {
  std::uint64_t bytes = 0;      ///< About the most that it holds; 0 for 16 GiB, or what fits.
  std::filesystem::path peers;  ///< A library that defines vramp_bench_peers.
  Deadline deadline;
};

/// Seconds for one allocation and one free, warm.
struct PairTimes {
  std::string allocator;
  double random = 0;
  double trace = 0;
  std::string failure{};  ///< Why it did not run, if it did not.
};

struct AllocBenchReport {
  std::uint64_t bytes = 0;
  std::size_t trace_divisor = 1;

  std::vector<PairTimes> pairs;  ///< vramp on its own stream is first.

  std::size_t threads = 8;
  double one_thread_rate = 0;  ///< Pairs a second.
  double all_threads_rate = 0;

  double seconds_at_a_thousand = 0;
  double seconds_at_a_million = 0;      ///< A thousand of them are in use.
  double seconds_over_all_million = 0;  ///< All are, so most calls miss the CPU's caches.
  std::size_t million = 0;              ///< Fewer where `bytes` is small.

  std::uint64_t trace_peak_live = 0;
  std::uint64_t trace_peak_reserved = 0;

  std::uint64_t scattered_request = 0;  ///< 45% of a limit of `bytes`, with every other block free.
  double scattered_seconds = 0;

  double upload_rate = 0;
  double download_rate = 0;
  Timings park;  ///< Of `bytes`, each into fresh memory.
  Timings wake;
};

AllocBenchReport run_alloc_bench(Device& device, const AllocBenchOptions& options);

}  // namespace vramp::detail
