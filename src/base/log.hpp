#pragma once

#include <chrono>
#include <filesystem>
#include <string_view>

namespace vramp::detail {

/// Notes a decision, or a failure that has no caller to go to. The library is silent unless
/// VRAMP_DEBUG is set; then this writes to stderr.
void log(std::string_view message) noexcept;

/// Sends the log to a file of bounded size instead. For single-threaded programs.
enum class Echo { none, to_stderr };
void log_to_file(const std::filesystem::path& path, Echo echo);

/// Logs how long each step of a long operation has taken.
class StepLog {
 public:
  /// The step began when the one before it ended, or when this was made.
  void ended(std::string_view step);

 private:
  std::chrono::steady_clock::time_point began_ = std::chrono::steady_clock::now();
};

}  // namespace vramp::detail
