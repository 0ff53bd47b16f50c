#pragma once

#include <map>
#include <span>
#include <vector>

#include "keeper/catalog.hpp"
#include "keeper/session.hpp"
#include "scheduler/policy.hpp"

namespace vramp::detail {

/// For each tenant's id, the number of the group with which it sleeps and wakes. That is the least
/// id among the group's members.
std::map<std::uint64_t, std::uint64_t> groups_by_tenant(std::span<Session* const> tenants,
                                                        Catalog& catalog);

/// Members that have shares cannot run without each other, so they get their room at once or not at
/// all. For each group that has several, this gives those that are off the GPU or leaving it, and
/// have not been granted a resume.
std::vector<std::vector<Session*>> joint_resumes(
    std::span<Session* const> tenants, const std::map<std::uint64_t, std::uint64_t>& groups);

/// Replaces those members' requests in `queue` with one, at the place of the first. While a member
/// has yet to ask, the others' requests are taken out, for a few seconds at most.
void join_requests(std::vector<RoomRequest>& queue, std::span<Session* const> members,
                   Deadline::Clock::time_point now);

}  // namespace vramp::detail
