#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "device/room_requests.hpp"
#include "protocol/histogram.hpp"
#include "protocol/stages.hpp"
#include "snapshot/savings.hpp"

// The part of the keeper's protocol that is about room on GPUs. A tenant sends its whole state at
// each change and gets no reply, so a new keeper needs nothing from the last.

namespace vramp::detail {

enum class Role : std::uint8_t {
  process,      ///< Under `vramp run`.
  reservation,  ///< Room for its tree's processes to come.
  one_off,      ///< Room for a load, or for a resume by a command.
  worker,       ///< The context of the process that snapshot/worker_protocol.hpp describes.
};

/// The keeper's order to one member of a group that it is putting to sleep.
struct Eviction {
  std::uint64_t serial = 0;
  Step step = Step::close;
  GpuBytes may_stay{};        ///< For Step::park_part: how much of the member's own memory.
  bool preempts = false;      ///< The member leaves even if it is busy.
  std::uint64_t meeting = 0;  ///< The same for all members. See agent/meeting.hpp.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.serial), field(2, self.step), field(3, self.may_stay),
                      field(4, self.preempts), field(5, self.meeting));
  }
};

struct OrderResult {
  std::uint64_t serial = 0;
  bool is_done = false;  ///< Otherwise the member runs again, or soon will.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.serial), field(2, self.is_done));
  }
};

struct TenantReport {
  std::uint64_t id = 0;
  std::uint64_t tree = 0;
  std::string name{};
  Role role = Role::process;
  std::int64_t idle_limit_ms = kNever;  ///< Never, unless it may be suspended.
  bool keeps_context = false;
  bool has_lost_a_keeper = false;
  std::string obstacle{};

  Phase phase = Phase::running;
  bool awaits_command = false;  ///< A command has suspended it, and only a command resumes it.
  bool is_commanded = false;    ///< A command is taking steps on it.
  bool can_park_part = false;   ///< If it is away, it is only partly parked.
  std::int64_t idle_ms = kNever;
  std::int64_t running_ms = 0;
  std::vector<std::uint64_t> storages{};  ///< Those that it has leases on.

  GpuBytes own{};        ///< On the GPUs now, without its context.
  GpuBytes context{};    ///< As last measured, if it is there now.
  GpuBytes shared{};     ///< Mapped, and counted as the keeper's.
  GpuBytes handed{};     ///< Of its own: what the worker has made, and NVML may not show as its.
  GpuBytes promised{};   ///< Granted, and not taken yet.
  GpuBytes prefilled{};  ///< Of that: what the worker has made for it already.
  GpuBytes absent{};     ///< Off the GPUs.
  GpuBytes absent_context{};  ///< The part of `absent` that is its context.
  std::int64_t host_bytes = 0;
  std::int64_t disk_bytes = 0;
  Savings savings{};
  std::uint64_t pinned_bytes = 0;  ///< Of host memory, by a worker.

  std::uint64_t grants_seen = 0;  ///< This and the requests for a report count on one connection.
  OrderResult last_order{};
  std::uint64_t report_requests_seen = 0;
  Want want{};

  std::int32_t priority = 0;
  std::int64_t slice_ms = kNever;
  std::int64_t swap_ms = 0;  ///< How long it last took to leave and to return.
  bool is_preemptible = false;
  bool rotates_alone = false;       ///< Its tree does not tie it to others.
  std::int64_t drain_ms = 600'000;  ///< The longest that a preemption waits for its GPU work.
  std::vector<std::uint64_t> share_ties{};  ///< The numbers of its tables of shares.

  static auto fields(auto& self) {
    return std::tuple(
        field(1, self.id), field(2, self.tree), field(3, self.name), field(4, self.role),
        field(5, self.idle_limit_ms), field(6, self.keeps_context),
        field(7, self.has_lost_a_keeper), field(8, self.obstacle), field(9, self.phase),
        field(10, self.awaits_command), field(11, self.is_commanded), field(12, self.idle_ms),
        field(13, self.running_ms), field(14, self.storages), field(15, self.own),
        field(16, self.context), field(17, self.shared), field(18, self.promised),
        field(19, self.absent), field(20, self.host_bytes), field(21, self.disk_bytes),
        field(22, self.grants_seen), field(23, self.last_order),
        field(24, self.report_requests_seen), field(25, self.want), field(26, self.savings),
        field(27, self.can_park_part), field(28, self.handed), field(29, self.pinned_bytes),
        field(30, self.prefilled), field(31, self.priority), field(32, self.slice_ms),
        field(33, self.swap_ms), field(34, self.is_preemptible), field(35, self.rotates_alone),
        field(36, self.drain_ms), field(37, self.share_ties), field(38, self.absent_context));
  }
};

/// Headroom.
struct AskHeadroom {
  TenantReport report;
  std::string uuid;

  static auto fields(auto& self) { return std::tuple(field(1, self.report), field(2, self.uuid)); }
};

struct Headroom {
  std::int64_t ceiling = 0;  ///< The most that the tenant could have.
  std::int64_t used = 0;
  std::int64_t budget = kNever;
  bool is_alone = false;   ///< So that the driver's answer is right.
  bool is_moving = false;  ///< A neighbour is, so the figures do not add up.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.ceiling), field(2, self.used), field(3, self.budget),
                      field(4, self.is_alone), field(5, self.is_moving));
  }
};

/// Place, for a tenant's bytes.
struct AskPlace {
  std::uint64_t id = 0;
  std::int64_t bytes = 0;

  static auto fields(auto& self) { return std::tuple(field(1, self.id), field(2, self.bytes)); }
};

struct Place {
  bool fits_in_memory = false;
  std::string spill;  ///< Empty if there is no folder on a disk.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.fits_in_memory), field(2, self.spill));
  }
};

struct TenantView {
  std::string name;
  std::int32_t pid = 0;  ///< As the keeper knows it; 0 if it does not.
  std::string state;
  GpuBytes held;
  std::int64_t host_bytes = 0;
  std::int64_t disk_bytes = 0;
  Savings savings{};
  bool is_worker = false;
  std::uint64_t pinned_bytes = 0;
  std::int32_t waits_for = 0;  ///< A pid; 0 if it is not one that the keeper knows.
  std::string why_waiting{};   ///< Goes after "waits"; empty unless it does.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.name), field(2, self.pid), field(3, self.state),
                      field(4, self.held), field(5, self.host_bytes), field(6, self.disk_bytes),
                      field(7, self.savings), field(8, self.is_worker), field(9, self.pinned_bytes),
                      field(10, self.waits_for), field(11, self.why_waiting));
  }
};

struct Overview {
  GpuBytes total;
  GpuBytes free;
  GpuBytes used;                                   ///< What counts against the budget.
  std::map<std::string, std::uint64_t> decisions;  ///< Counts, by kind.
  std::uint64_t waiting = 0;
  Histogram waits;  ///< From a request to its grant.
  Histogram wakes;  ///< From a sleeper's request until it runs.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.total), field(2, self.free), field(3, self.used),
                      field(4, self.decisions), field(5, self.waiting), field(7, self.waits),
                      field(8, self.wakes));
  }
};

}  // namespace vramp::detail
