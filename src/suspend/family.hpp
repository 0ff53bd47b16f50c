#pragma once

#include <vector>

#include "suspend/locks.hpp"
#include "suspend/member.hpp"

namespace vramp::detail {

/// The process and its descendants that have started CUDA, with those that share memory with any of
/// them, by pid. The caller is a member only if it is that process. To change them give `locks`:
/// each is then taken before its state is read.
std::vector<Member> cuda_family(pid_t pid, FileLocks* locks, const Deadline& deadline);

/// Throws Error (refused) if a process outside the family has come to share memory with it.
void refuse_newcomers(std::span<const Member> family);

/// Throws Error (refused) if it is empty.
void require_cuda(pid_t pid, std::span<const Member> family);

/// Of the one that is furthest from running.
ProcessState state_of(std::span<const Member> family);

}  // namespace vramp::detail
