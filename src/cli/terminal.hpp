#pragma once

#include <nlohmann/json_fwd.hpp>

#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "vramp/deadline.hpp"

namespace vramp::cli {

using Json = nlohmann::ordered_json;

/// To stdout. Throws Error if it cannot be written.
void print(std::string_view output);

/// To stderr, after the program's name.
void complain(const std::string& message);

/// In ASCII, so that no name can steer a terminal that shows it.
void print_json(const Json& value);

/// Columns that line up. Every cell is made printable.
class Table {
 public:
  /// `alignment` has an 'l' or an 'r' for each column.
  explicit Table(std::string_view alignment) : alignment_(alignment) {}

  void add(std::vector<std::string> cells);
  void print() const;

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> rows_;
};

/// "1.25 ms", "3.40 s".
std::string human_seconds(double seconds);

/// In powers of ten, as links and disks are rated: "48.2 GB/s".
std::string human_rate(double bytes_per_second);

/// On stderr, if that is a terminal. It erases itself.
class ProgressBar {
 public:
  ProgressBar() = default;
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(std::uint64_t done, std::uint64_t total);

 private:
  bool shown_ = false;
};

/// From now on the first SIGINT or SIGTERM only ends waits on the result, so that the command can
/// clean up and say so. A second one kills it.
Deadline until_interrupted();

}  // namespace vramp::cli
