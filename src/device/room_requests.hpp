#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "base/fields.hpp"

// A request for room on GPUs, and its answers.

namespace vramp::detail {

/// By a GPU's UUID.
using GpuBytes = std::map<std::string, std::int64_t>;

inline std::int64_t bytes_on(const GpuBytes& all, const std::string& uuid) {
  const auto found = all.find(uuid);
  return found != all.end() ? found->second : 0;
}

inline void add_to(GpuBytes& sum, const GpuBytes& more, std::int64_t sign = 1) {
  for (const auto& [uuid, bytes] : more) sum[uuid] += sign * bytes;
}

inline std::int64_t total_of(const GpuBytes& all) {
  std::int64_t total = 0;
  for (const auto& [uuid, bytes] : all) total += bytes;
  return total;
}

enum class Phase : std::uint8_t { running, leaving, away, returning };

inline constexpr std::int64_t kNever = -1;
inline constexpr std::int64_t kLargestSize = std::int64_t{1} << 46U;

struct Want {
  std::uint64_t serial = 0;  ///< 0 for none.
  GpuBytes bytes{};          ///< What the grants that it has seen still lack.
  GpuBytes margin{};         ///< Has to be free beside the first grant.

  GpuBytes minimum_to_start{};  ///< Only a resume has this.
  bool resumes = false;
  bool is_asked_to_wake = false;
  bool is_urgent = false;             ///< It cannot be suspended while it waits.
  bool is_stalled = false;            ///< It has begun, and has used all that it got.
  std::int64_t patience_ms = kNever;  ///< For a busy process to become idle.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.serial), field(2, self.bytes), field(3, self.margin),
                      field(4, self.minimum_to_start), field(5, self.resumes),
                      field(6, self.is_asked_to_wake), field(7, self.is_urgent),
                      field(8, self.is_stalled), field(9, self.patience_ms));
  }
};

/// It may be more than was wanted, or for a resume a part.
struct Grant {
  std::uint64_t serial = 0;
  GpuBytes bytes;

  static auto fields(auto& self) { return std::tuple(field(1, self.serial), field(2, self.bytes)); }
};

struct Refusal {
  std::uint64_t serial = 0;
  std::string uuid;
  std::int64_t available = 0;

  /// If false, the GPU is merely full, and the caller may still try the driver.
  bool is_final = false;

  static auto fields(auto& self) {
    return std::tuple(field(1, self.serial), field(2, self.uuid), field(3, self.available),
                      field(4, self.is_final));
  }
};

}  // namespace vramp::detail
