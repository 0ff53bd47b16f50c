#include "keeper/groups.hpp"

#include <algorithm>
#include <set>

namespace vramp::detail {
namespace {

/// Tenants that have one of these numbers in common are one group. Trees, channels and shares tie
/// them, and with --each a tree's shared buffers take the tree's place.
std::vector<std::uint64_t> ties_of(const TenantReport& report, Catalog& catalog) {
  std::vector<std::uint64_t> ties{report.rotates_alone ? report.id : report.tree};
  ties.insert(ties.end(), report.share_ties.begin(), report.share_ties.end());
  for (const std::uint64_t id : report.storages) {
    const Storage* storage = catalog.storage_with_id(id);
    const Kind kind = storage != nullptr ? storage->record.traits.kind : Kind::bundle;
    if (kind == Kind::channel) ties.push_back(id);
    if (kind == Kind::buffer && report.rotates_alone) ties.push_back(id ^ report.tree);
  }
  return ties;
}

}  // namespace

std::map<std::uint64_t, std::uint64_t> groups_by_tenant(std::span<Session* const> tenants,
                                                        Catalog& catalog) {
  std::map<std::uint64_t, std::uint64_t> groups;
  std::map<std::uint64_t, std::uint64_t> member_by_tie;
  for (const Session* session : tenants) {
    const TenantReport& report = session->tenancy->report;
    groups[report.id] = report.id;
    for (const std::uint64_t tie : ties_of(report, catalog)) {
      const auto [least, other] = std::minmax(
          {groups[report.id], groups[member_by_tie.try_emplace(tie, report.id).first->second]});
      if (least == other) continue;
      for (auto& [id, group] : groups) group = group == other ? least : group;
    }
  }
  return groups;
}

std::vector<std::vector<Session*>> joint_resumes(
    std::span<Session* const> tenants, const std::map<std::uint64_t, std::uint64_t>& groups) {
  std::map<std::uint64_t, std::vector<Session*>> by_group;
  for (Session* session : tenants) {
    const TenancyRecord& tenancy = *session->tenancy;
    const TenantReport& report = tenancy.report;
    const bool has_begun = report.phase == Phase::returning || !tenancy.unseen_grants.empty();
    if (!report.share_ties.empty() && report.phase != Phase::running && !has_begun &&
        !report.awaits_command)
      by_group[groups.at(report.id)].push_back(session);
  }
  std::vector<std::vector<Session*>> joint;
  for (auto& [group, members] : by_group) {
    if (members.size() > 1) joint.push_back(std::move(members));
  }
  return joint;
}

void join_requests(std::vector<RoomRequest>& queue, std::span<Session* const> members,
                   Deadline::Clock::time_point now) {
  constexpr std::chrono::seconds kPatience(5);
  std::set<std::uint64_t> asking;
  auto first_asked = now;
  bool is_one_leaving = false;
  for (const Session* member : members) {
    const TenancyRecord& tenancy = *member->tenancy;
    is_one_leaving = is_one_leaving || tenancy.report.phase == Phase::leaving;
    if (!tenancy.report.want.resumes || !tenancy.open_want(now)) continue;
    asking.insert(tenancy.report.id);
    first_asked = std::min(first_asked, tenancy.wanting_since);
  }
  const auto is_theirs = [&](const RoomRequest& one) { return asking.contains(one.occupant); };
  const bool is_complete = asking.size() == members.size();
  if (!is_complete && (is_one_leaving || now < first_asked + kPatience)) {
    std::erase_if(queue, is_theirs);
    return;
  }
  const auto joint = std::ranges::find_if(queue, is_theirs);
  if (joint == queue.end()) return;
  for (const RoomRequest& other : std::span(std::next(joint), queue.end())) {
    if (!is_theirs(other)) continue;
    add_to(joint->want.bytes, other.want.bytes);
    add_to(joint->want.minimum_to_start, other.want.minimum_to_start);
    for (const auto& [uuid, bytes] : other.want.margin)
      joint->want.margin[uuid] = std::max(joint->want.margin[uuid], bytes);
    joint->companions.push_back(other.occupant);
  }
  queue.erase(std::remove_if(std::next(joint), queue.end(), is_theirs), queue.end());
}

}  // namespace vramp::detail
