#pragma once

#include <vector>

#include "protocol/room.hpp"
#include "suspend/drive.hpp"
#include "suspend/family.hpp"
#include "suspend/footprint.hpp"
#include "suspend/process_files.hpp"

namespace vramp::detail {

/// One suspend() or resume() of a family: it drives the coordinator, and checks before each step
/// that nothing would be lost. The state is all in the agents, the driver and the footprints, so
/// whoever comes after a kill can go on.
class Transaction {
 public:
  /// Waits for the lock on every member.
  Transaction(pid_t pid, Deadline deadline);

  SuspensionReport suspend(const SuspendOptions& options,
                           SavePurpose purpose = SavePurpose::parking);
  SuspensionReport resume(std::chrono::milliseconds wait);

  /// The keeper cannot take such a member's memory while this object exists.
  [[nodiscard]] bool has_partly_parked_member() const;

  /// Gives each agent a request that changes no stage, or only its wake rule.
  void tell_agents(const AgentRequest& request);

  /// Gives that member memory for its resume, which then needs so much less room.
  void hand_filled(pid_t pid, const std::string& uuid, std::span<const Descriptor> filled);

  /// Gives up the room and the locks that the last operation took, so that another can follow.
  void end_operation();

  /// For an undo, which must not be interrupted.
  void ignore_deadline() { deadline_ = {}; }

  [[nodiscard]] const std::vector<Member>& members() const noexcept { return family_; }
  [[nodiscard]] Checkpointed checkpointed(const Member& member) const;

 private:
  [[nodiscard]] std::vector<MemberState> states() const;
  void check_options(const SuspendOptions& options, const std::string& folder);

  /// Takes the locks and makes the checks that come before the first member takes that step of a
  /// suspension.
  void begin_row(const Transition& row, const std::string& folder, bool keep_context);
  void forget_what_was_undone() const;
  void refuse_ties() const;
  [[nodiscard]] std::set<std::string> gpus_to_leave(bool keep_context) const;

  /// What the save and the checkpoint will fill together. It is claimed once, since a command that
  /// has a GPU's lock must not wait for host memory.
  [[nodiscard]] HostClaim host_claim(const std::string& folder, bool keep_context) const;
  void unshare();
  void record_footprints();

  void claim_room(const BytesByUuid& needed, std::span<const Checkpointed> waiting,
                  std::chrono::milliseconds wait);
  void secure_room(std::chrono::milliseconds wait);
  OrderUnderWay begin_resume_step(const Coordinator::Order& order);

  /// `afterwards` is called once the step has succeeded.
  OrderUnderWay begin(const Coordinator::Order& order, const AgentRequest& request,
                      std::function<void()> afterwards);
  [[nodiscard]] bool goes_in_parallel(const Transition& row, const AgentRequest& request) const;
  void count_regions(const Member& member);
  void unenroll() const;

  /// The memory that agents have taken off the GPUs.
  [[nodiscard]] BytesByUuid parked_regions() const;
  [[nodiscard]] bool has_checkpointed_this_process() const;
  [[nodiscard]] std::vector<GpuUsage> gpu_usage() const;

  Process root_;
  Deadline deadline_;
  KeeperDirectory directory_;
  ProcessFiles footprints_;
  FileLocks process_locks_;
  std::vector<Member> family_;
  bool works_together_ = false;  // Some members share memory, or use NCCL.
  std::optional<RoomClaim> room_;
  std::set<std::string> gpus_;  // Those whose locks a step may need.
  std::optional<HostClaim> host_claim_;
  StepLocks locks_;
  SuspensionReport report_;
};

}  // namespace vramp::detail
