#pragma once

#include <filesystem>
#include <optional>

#include "vramp/bundle.hpp"

namespace vramp::detail {

struct LoadBenchOptions {
  std::filesystem::path model;    ///< Empty for a generated one.
  std::filesystem::path scratch;  ///< Where generated files go.
  std::filesystem::path save_to;  ///< If set, the generated model goes here instead, and stays.
  std::uint64_t bytes = 0;        ///< Of the generated model; 0 for 16 GB, or what fits.
  std::size_t runs = 5;
  Deadline deadline;
};

/// The first call in the process, and the median of the later ones, in seconds.
struct Timings {
  double first = 0;
  double later = 0;
};

/// Rates are in bytes a second. Every kind of load and the attach are checked against the files.
struct LoadBenchReport {
  std::uint64_t bytes = 0;
  std::size_t tensors = 0;
  double link_rate = 0;
  Timings warm;
  std::optional<double> resident_seconds;  ///< Nothing if the model was resident already.
  Timings attach;
  std::optional<double> disk_rate;  ///< Nothing without O_DIRECT or a cache that can be emptied.
  std::optional<double> cold_seconds;
  std::uint64_t host_memory_bytes = 0;  ///< The peak beyond the context's and the tensors' own.
  double seconds_for_10k_tensors = 0;
  double seconds_for_100k_tensors = 0;
};

/// Call it before any other load in the process. Throws Error if any byte is wrong.
LoadBenchReport run_load_bench(Device& device, const LoadBenchOptions& options);

}  // namespace vramp::detail
