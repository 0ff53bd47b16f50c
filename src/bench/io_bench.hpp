#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "vramp/deadline.hpp"
#include "vramp/device.hpp"

namespace vramp::detail {

struct IoBenchOptions {
  std::uint64_t bytes = 0;  ///< 0 chooses.
  std::filesystem::path scratch;
  Deadline deadline{};
};

/// Each is a rate, so more is better.
struct IoFigure {
  enum class Unit { bytes, operations };

  std::string name;
  Unit unit = Unit::bytes;
  double vramp = 0;
  std::optional<double> nvidia{};  ///< At its best setting.
  std::optional<double> limit{};
  std::string limit_name{};
};

struct IoBenchReport {
  std::uint64_t bytes = 0;
  std::vector<IoFigure> figures;
  std::string nvidias_trouble;  ///< Why its figures are missing, if any are.
};

/// vramp is measured through its drop-in, by the same code as NVIDIA's library.
IoBenchReport run_io_bench(Device& gpu, const IoBenchOptions& options);

}  // namespace vramp::detail
