#pragma once

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <span>
#include <vector>

#include "base/stopwatch.hpp"

// What benchmarks have in common.

namespace vramp::detail {

inline std::string this_command() { return std::filesystem::canonical("/proc/self/exe"); }

double median(std::vector<double> values);

/// Incompressible, and different for each `seed`.
void fill_random(std::span<std::byte> bytes, std::uint64_t seed);

/// Calls `work(item, thread)` for every item, in order, from `threads` threads. Throws the first
/// failure.
void for_each_in_parallel(std::size_t items, std::size_t threads,
                          const std::function<void(std::size_t, std::size_t)>& work);

/// A new folder inside `parent`, removed with all that is in it.
class ScratchFolder {
 public:
  explicit ScratchFolder(const std::filesystem::path& parent);
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder();

  [[nodiscard]] const std::filesystem::path& path() const noexcept { return path_; }

 private:
  std::filesystem::path path_;
};

}  // namespace vramp::detail
