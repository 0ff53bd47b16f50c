// How a Transaction suspends its family.

#include <algorithm>
#include <set>
#include <utility>

#include "base/failure.hpp"
#include "base/random.hpp"
#include "base/stopwatch.hpp"
#include "base/text.hpp"
#include "scheduler/policy.hpp"
#include "snapshot/parked_bytes.hpp"
#include "suspend/notes.hpp"
#include "suspend/obstacles.hpp"
#include "suspend/peers.hpp"
#include "suspend/roster.hpp"
#include "suspend/transaction.hpp"
#include "transfer/source_file.hpp"

namespace vramp::detail {
namespace {

void require_agent(const Member& member) {
  if (member.agent() != nullptr) return;
  throw Error(Errc::refused, std::to_string(member.pid()),
              text("process {} {}, and the driver alone can neither park in a folder nor keep a "
                   "context or a copy",
                   member.pid(), why_without_agent(member)),
              "Leave those options out, or start it with `vramp run`.");
}

/// Throws unless the room for its restore can be checked, on every GPU that it is known to use.
void require_readable_gpus(const Member& member, std::span<const GpuUsage> usage) {
  const auto regions =
      member.agent() != nullptr ? member.agent()->regions : std::vector<BytesOnGpu>();
  for (const auto& [uuid, bytes] : regions) require_readable(uuid, usage);
  const bool is_listed = std::ranges::any_of(
      usage, [&](const GpuUsage& gpu) { return gpu.bytes_by_process.contains(member.pid()); });
  if (regions.empty() && !is_listed && has_unreadable_gpu(usage) && has_cuda_context(member.pid()))
    throw may_use_unreadable_gpu(member.pid(), "Nothing has changed.");
}

}  // namespace

SuspensionReport Transaction::suspend(const SuspendOptions& options, SavePurpose purpose) {
  const std::string folder = existing_folder(options.to);
  check_options(options, folder);
  Coordinator coordinator(Operation::suspend,
                          options.keep_context ? Stage::parked : Stage::checkpointed, states());
  const auto start = Deadline::Clock::now();
  const Transition* present_row = nullptr;
  const std::uint64_t meeting = works_together_ ? unpredictable_number() | 1U : 0;
  const auto begin_order = [&](const Coordinator::Order& order) {
    const Transition& row = *order.transition;
    const Member& member = family_[order.member];
    if (std::exchange(present_row, &row) != &row) begin_row(row, folder, options.keep_context);
    if (row.step == Step::restore) {
      const std::vector<GpuUsage> usage = gpu_usage();
      require_room(room_needed(std::array{checkpointed(member)}, {}, usage), usage);
    }
    const auto timeout =
        row.step == Step::drain ? options.timeout - time_since(start) : options.timeout;
    const AgentRequest request{
        .step = row.step,
        .timeout_ms = timeout.count(),
        .folder = folder,
        .keep_copy = options.keep_copy,
        .footprint = row.step == Step::checkpoint ? checkpointed(member).footprint : Footprint(),
        .purpose = purpose,
        .keeps_context = options.keep_context,
        .meeting = meeting};
    return begin(order, request, [this, &row, &member] {
      if (row.step != Step::save && row.step != Step::save_and_evacuate) return;
      count_regions(member);
      if (const AgentStatus* agent = member.agent();
          agent != nullptr && !agent->savings.why_copied.empty())
        report_.notes.push_back(text("the weights of process {} were copied: {}", member.pid(),
                                     agent->savings.why_copied));
    });
  };
  if (const auto failure = failure_of([&] { drive_in_parallel(coordinator, begin_order); })) {
    forget_what_was_undone();
    if (coordinator.outcome() != Coordinator::Outcome::incomplete) std::rethrow_exception(failure);
    while_trying("part of it stays suspended until it is resumed",
                 [&] { std::rethrow_exception(failure); });
  }
  const bool has_checkpointed = std::ranges::any_of(
      family_, [](const Member& member) { return member.stage() == Stage::checkpointed; });
  report_.state = has_checkpointed ? ProcessState::checkpointed : ProcessState::parked;
  return report_;
}

void Transaction::check_options(const SuspendOptions& options, const std::string& folder) {
  for (const Member& member : family_) {
    std::ranges::copy(notes_about(member, folder, options.keep_context),
                      std::back_inserter(report_.notes));
    if (member.stage() == Stage::checkpointed) continue;
    if (member.process().handle().alive()) refuse_ties_to_peers(member.process().handle());
    refuse_obstacle(member.pid(), member.obstacle(), options.keep_context);
    if (member.agent() == nullptr && member.process().handle().alive())
      refuse_ranks_and_sharers(member.process().handle());
    if (!folder.empty() || options.keep_context || options.keep_copy) require_agent(member);
  }
}

void Transaction::begin_row(const Transition& row, const std::string& folder, bool keep_context) {
  if (row.role == Transition::Role::undo) {
    deadline_ = {};
    locks_.hold(row.locks, {}, gpus_, deadline_);
    return;
  }
  // Once all have left the GPU, finishing is quicker than going back for a late interrupt.
  if (row.from != row.to) deadline_.check("the suspension");
  if (row.locks.gpus && gpus_.empty()) gpus_ = gpus_to_leave(keep_context);
  if (row.locks.host && !host_claim_) host_claim_ = host_claim(folder, keep_context);
  locks_.hold(row.locks, host_claim_.value_or(HostClaim()), gpus_, deadline_);
  if (row.step == Step::save) refuse_ties();
  if (row.step == Step::save && !keep_context) refuse_newcomers(family_);
  if (row.step != Step::evacuate && row.step != Step::checkpoint) return;
  // Each member is enrolled, so that it is not lost from sight if its parent ends.
  enroll_while_suspended(directory_, root_.handle());
  for (const Member& member : family_)
    enroll_while_suspended(directory_, member.process().handle());
  if (row.step != Step::checkpoint) return;
  unshare();
  record_footprints();
}

void Transaction::forget_what_was_undone() const {
  for (const Member& member : family_) {
    if (member.stage() != Stage::checkpointed) footprints_.remove(member.process().handle());
  }
  const auto runs = [](const Member& member) { return member.stage() == Stage::running; };
  if (std::ranges::all_of(family_, runs)) failure_of([&] { unenroll(); });
}

// The members are held, so what this finds stays true.
void Transaction::refuse_ties() const {
  for (const Member& member : family_) {
    if (member.stage() != Stage::held || !member.process().handle().alive()) continue;
    refuse_ties_to_peers(member.process().handle());
    if (member.agent() != nullptr) continue;
    refuse_ranks_and_sharers(member.process().handle());
    refuse_shared_regions(member.process().handle());
  }
}

std::set<std::string> Transaction::gpus_to_leave(bool keep_context) const {
  std::set<std::string> uuids;
  for (const Member& member : family_) {
    if (member.agent() == nullptr) continue;
    for (const auto& [uuid, bytes] : member.agent()->regions) uuids.insert(uuid);
  }
  if (keep_context) return uuids;
  const std::vector<GpuUsage> usage = gpu_usage();
  for (const Member& member : family_) {
    if (member.stage() != Stage::checkpointed) require_readable_gpus(member, usage);
    for (const GpuUsage& gpu : usage) {
      if (gpu.bytes_by_process.contains(member.pid())) uuids.insert(gpu.uuid);
    }
  }
  return uuids;
}

HostClaim Transaction::host_claim(const std::string& folder, bool keep_context) const {
  HostClaim claim{root_.pid()};
  const std::vector<GpuUsage> usage = keep_context ? std::vector<GpuUsage>() : gpu_usage();
  for (const Member& member : family_) {
    if (member.stage() == Stage::checkpointed) continue;
    std::uint64_t to_park = 0;
    if (member.agent() != nullptr && member.stage() < Stage::parked) {
      for (const auto& [uuid, bytes] : member.agent()->regions) to_park += bytes;
    }
    if (folder.empty()) claim.bytes += to_park;
    if (keep_context) continue;
    const std::uint64_t listed =
        Footprint::measure(member.process().handle(), usage, {}).gpu_bytes();
    const std::uint64_t if_unlisted = member.agent() != nullptr ? kLargeContext : kLargestSize;
    claim.bytes += listed > to_park ? listed - to_park : if_unlisted;
  }
  return claim;
}

// All members are parked by now. What they share must not count as part of their contexts.
void Transaction::unshare() {
  std::vector<Member*> under_way;
  std::exception_ptr first_failure;
  const auto unless_ended = [&](const auto& step) {
    const auto failure = failure_of(step);
    if (failure && !first_failure && !has_ended(failure)) first_failure = failure;
    return !failure;
  };
  for (Member& member : family_) {
    if (member.stage() == Stage::parked && has_shares(member.process().handle()) &&
        unless_ended([&] { member.begin({Step::unshare}, locks_); }))
      under_way.push_back(&member);
  }
  for (Member* member : under_way) {
    if (unless_ended([&] { member->finish(Step::unshare, Stage::parked, {}); }))
      report_.bytes += member->detached_bytes();
  }
  if (first_failure) std::rethrow_exception(first_failure);
}

void Transaction::record_footprints() {
  const std::vector<GpuUsage> usage = gpu_usage();
  const BytesByUuid parked = parked_regions();
  for (const Member& member : family_) {
    if (member.stage() != Stage::parked) continue;
    const Footprint footprint = Footprint::measure(member.process().handle(), usage, parked);
    report_.bytes += footprint.gpu_bytes();
    report_.driver_bytes += footprint.gpu_bytes();
    require_host_room(member.pid(), report_.driver_bytes);
    footprints_.save(member.process().handle(), footprint);
  }
}

}  // namespace vramp::detail
