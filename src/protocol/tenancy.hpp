#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <tuple>
#include <vector>

// The part of the keeper's protocol that is about room on GPUs. A tenant sends its whole state at
// each change and gets no reply, so a new keeper needs nothing from the last.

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

enum class Role : std::uint8_t {
  process,      ///< Under `vramp run`.
  reservation,  ///< Room for its tree's processes to come.
  one_off,      ///< Room for a load, or for a resume by a command.
};

inline constexpr std::int64_t kNever = -1;
inline constexpr std::int64_t kLargestSize = std::int64_t{1} << 46U;

struct Want {
  std::uint64_t serial = 0;  ///< 0 for none.
  GpuBytes bytes{};          ///< What the grants that it has seen still lack.
  GpuBytes margin{};         ///< Has to be free beside the first grant.

  /// Only a resume has this, the least with which it can begin.
  GpuBytes first{};
  std::uint8_t resumes = 0;
  std::uint8_t is_summoned = 0;
  std::uint8_t is_urgent = 0;         ///< It cannot be suspended while it waits.
  std::uint8_t is_stalled = 0;        ///< It has begun, and has used all that it got.
  std::int64_t patience_ms = kNever;  ///< For a busy process to become idle.

  static auto fields(auto& self) {
    return std::tie(self.serial, self.bytes, self.margin, self.first, self.resumes,
                    self.is_summoned, self.is_urgent, self.is_stalled, self.patience_ms);
  }
};

struct TenantReport {
  std::uint64_t id = 0;
  std::uint64_t tree = 0;
  std::string name{};
  Role role = Role::process;
  std::int64_t idle_limit_ms = kNever;  ///< Never, unless it may be suspended.
  std::uint8_t keeps_context = 0;
  std::uint8_t has_lost_a_keeper = 0;
  std::string obstacle{};

  Phase phase = Phase::running;
  std::uint8_t is_detained = 0;   ///< By a command, until another resumes it.
  std::uint8_t is_commanded = 0;  ///< A command is taking steps on it.
  std::int64_t idle_ms = kNever;
  std::int64_t running_ms = 0;
  std::vector<std::uint64_t> storages{};  ///< Those that it has leases on.

  GpuBytes own{};       ///< On the GPUs now, without its context.
  GpuBytes context{};   ///< As last measured, if it is there now.
  GpuBytes shared{};    ///< Mapped, and counted as the keeper's.
  GpuBytes promised{};  ///< Granted, and not taken yet.
  GpuBytes absent{};    ///< Off the GPUs.
  std::int64_t host_bytes = 0;
  std::int64_t disk_bytes = 0;

  std::uint64_t grants_seen = 0;  ///< All on this connection.
  std::uint64_t evictions_seen = 0;
  std::uint64_t roll_calls_seen = 0;
  Want want{};

  static auto fields(auto& self) {
    return std::tie(self.id, self.tree, self.name, self.role, self.idle_limit_ms,
                    self.keeps_context, self.has_lost_a_keeper, self.obstacle, self.phase,
                    self.is_detained, self.is_commanded, self.idle_ms, self.running_ms,
                    self.storages, self.own, self.context, self.shared, self.promised, self.absent,
                    self.host_bytes, self.disk_bytes, self.grants_seen, self.evictions_seen,
                    self.roll_calls_seen, self.want);
  }
};

/// It may be more than was wanted, or for a resume a part.
struct Grant {
  std::uint64_t serial = 0;
  GpuBytes bytes;

  static auto fields(auto& self) { return std::tie(self.serial, self.bytes); }
};

struct Refusal {
  std::uint64_t serial = 0;
  std::string uuid;
  std::int64_t available = 0;

  /// Else the GPU is only full, which the driver may as well say.
  std::uint8_t binds = 0;

  static auto fields(auto& self) {
    return std::tie(self.serial, self.uuid, self.available, self.binds);
  }
};

/// Headroom.
struct AskHeadroom {
  TenantReport report;
  std::string uuid;

  static auto fields(auto& self) { return std::tie(self.report, self.uuid); }
};

struct Headroom {
  std::int64_t ceiling = 0;  ///< The most that the tenant could have.
  std::int64_t used = 0;
  std::int64_t budget = kNever;
  std::uint8_t is_alone = 0;   ///< So that the driver's answer is right.
  std::uint8_t is_moving = 0;  ///< A neighbour is, so the figures do not add up.

  static auto fields(auto& self) {
    return std::tie(self.ceiling, self.used, self.budget, self.is_alone, self.is_moving);
  }
};

/// Place, for a tenant's bytes.
struct AskPlace {
  std::uint64_t id = 0;
  std::int64_t bytes = 0;

  static auto fields(auto& self) { return std::tie(self.id, self.bytes); }
};

struct Place {
  std::uint8_t fits_in_memory = 0;
  std::string spill;  ///< Empty if there is no folder on a disk.

  static auto fields(auto& self) { return std::tie(self.fits_in_memory, self.spill); }
};

struct TenantView {
  std::string name;
  std::int32_t pid = 0;  ///< As the keeper knows it; 0 if it does not.
  std::string state;
  GpuBytes held;
  std::int64_t host_bytes = 0;
  std::int64_t disk_bytes = 0;

  static auto fields(auto& self) {
    return std::tie(self.name, self.pid, self.state, self.held, self.host_bytes, self.disk_bytes);
  }
};

struct Overview {
  GpuBytes total;
  GpuBytes free;
  GpuBytes used;                                   ///< What counts against the budget.
  std::map<std::string, std::uint64_t> decisions;  ///< Counts, by kind.
  std::uint64_t waiting = 0;
  std::uint64_t waited_ms = 0;

  static auto fields(auto& self) {
    return std::tie(self.total, self.free, self.used, self.decisions, self.waiting, self.waited_ms);
  }
};

}  // namespace vramp::detail
