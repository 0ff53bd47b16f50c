#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/fields.hpp"
#include "protocol/keeper_directory.hpp"
#include "suspend/process_handle.hpp"

// The processes that `vramp run` has started or that are suspended, and their names. It is kept in
// the keeper's directory, and needs no keeper.

namespace vramp::detail {

/// A process's record in the roster.
struct Enrolment {
  static constexpr RecordKind kKind = RecordKind::enrolment;

  std::string name;
  bool for_life = false;  ///< Otherwise only while it is suspended.

  static auto fields(auto& self) {
    return std::tuple(field(1, self.name), field(2, self.for_life));
  }
};

struct Enrolled {
  pid_t pid = 0;
  std::string name;  ///< It may be empty.
};

/// Why that cannot be a process's name; empty if it can.
std::string fault_in_process_name(std::string_view name);

/// Both throw Error (refused) if another process has that name.
void require_free_name(const KeeperDirectory& directory, const std::string& name, pid_t wanted_by);
void enroll(const ProcessHandle& process, const std::string& name);

void enroll_while_suspended(const KeeperDirectory& directory, const ProcessHandle& process);
void unenroll_if_only_suspended(const KeeperDirectory& directory, const ProcessHandle& process);

/// By pid.
std::vector<Enrolled> enrolled_processes(const KeeperDirectory& directory);
std::optional<pid_t> process_named(std::string_view name);

}  // namespace vramp::detail
