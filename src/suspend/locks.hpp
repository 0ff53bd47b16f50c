#pragma once

#include <sys/types.h>

#include <optional>
#include <set>
#include <string>
#include <vector>

#include "protocol/keeper_directory.hpp"
#include "suspend/coordinator.hpp"

namespace vramp::detail {

/// The part of the lock file in which groups meet. See agent/meeting.hpp.
inline constexpr ByteRange kMeetingBytes{std::uint64_t{1} << 62U, std::uint64_t{1} << 60U};

struct HostClaim {
  pid_t pid = 0;            ///< The process whose cgroup limits the memory.
  std::uint64_t bytes = 0;  ///< The most that will be filled.
};

/// Locks that all of the user's processes share, held until destruction or death. Take processes,
/// then the host, then GPUs, and each kind in ascending order.
class FileLocks {
 public:
  explicit FileLocks(const KeeperDirectory& directory);
  explicit FileLocks(Descriptor file) : file_(std::move(file)) {}

  void take_process(pid_t pid, const Deadline& deadline);

  /// Claims host memory that a suspension is about to fill, so that no two count on the same room.
  /// It waits until all claims together fit, or this is the only one. In that case the caller still
  /// has to check that the room is there.
  void take_host(const HostClaim& claim, const Deadline& deadline);

  /// While it is held no other process is restored on that GPU, and no program under `vramp run`
  /// starts a context there.
  void take_gpu(const std::string& uuid, const Deadline& deadline);
  void take_names();

  /// The locks also last while a copy of this is open.
  [[nodiscard]] const Descriptor& descriptor() const noexcept { return file_; }

 private:
  void take(std::uint64_t byte, std::string_view subject, const Deadline& deadline);

  Descriptor file_;
};

/// Waits for those GPUs' locks. The result is empty if the keeper's directory cannot be used and
/// has no lock file of this user's, so that nobody can hold a lock there. Any other failure is
/// thrown.
std::optional<FileLocks> lock_gpus(const std::set<std::string>& uuids, const Deadline& deadline);

/// The locks that the steps of one operation declare.
class StepLocks {
 public:
  /// Gives up the locks that are not needed, and waits for those that are missing. A claim that is
  /// held keeps its size, and one of no bytes is not taken.
  void hold(NeededLocks needed, const HostClaim& claim, const std::set<std::string>& gpus,
            const Deadline& deadline);

  /// Copies of the descriptors that hold them.
  [[nodiscard]] std::vector<Descriptor> descriptors() const;

 private:
  std::optional<FileLocks> host_;
  std::optional<FileLocks> gpus_;
};

}  // namespace vramp::detail
