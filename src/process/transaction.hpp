#pragma once

#include <vector>

#include "process/family.hpp"
#include "process/footprint.hpp"
#include "process/process_files.hpp"
#include "protocol/room.hpp"

namespace vramp::detail {

/// One suspend() or resume() of a family, phase by phase. The state is all in the agents, the
/// driver and the footprints, so whoever comes after a kill can go on.
class Transaction {
 public:
  /// Waits for its turn on every member.
  Transaction(pid_t pid, Deadline deadline);

  SuspensionReport suspend(const SuspendOptions& options);
  SuspensionReport resume(std::chrono::milliseconds wait);

 private:
  void hold(const SuspendOptions& options);
  void leave_gpus(const SuspendOptions& options, Turns& gpus);
  void record_footprints(const BytesByUuid& parked);
  bool roll_back(std::span<const Stage> before, const Turns& gpus) noexcept;
  void claim_room(const BytesByUuid& needed, std::span<const Checkpointed> waiting,
                  std::chrono::milliseconds wait);
  void return_to_gpus(Turns& gpus, std::chrono::milliseconds wait);
  void unenroll() const;

  /// Has each member that is at `from` take the step, then calls `after` with it.
  void advance(Stage from, const AgentRequest& request, const Turns& lent,
               const std::function<void(Member&)>& after = {});
  void advance_one(Member& member, const AgentRequest& request, const Turns& lent);
  void count_regions(const Member& member);

  [[nodiscard]] BytesByUuid regions_from(Stage least) const;
  [[nodiscard]] Checkpointed checkpointed(const Member& member) const;
  [[nodiscard]] bool has_checkpointed_this_process() const;
  [[nodiscard]] std::vector<GpuUsage> gpu_usage() const;

  Process root_;
  Deadline deadline_;
  KeeperDirectory directory_;
  ProcessFiles footprints_;
  Turns turns_;
  std::vector<Member> family_;
  std::optional<RoomClaim> room_;
  SuspensionReport report_;
};

}  // namespace vramp::detail
