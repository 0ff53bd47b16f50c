#pragma once

#include <vector>

#include "suspend/locks.hpp"
#include "suspend/member.hpp"

namespace vramp::detail {

/// The process and its descendants that have started CUDA, by pid; never the caller as a
/// descendant. To change them give `locks`: each is then taken before its state is read.
std::vector<Member> cuda_family(pid_t pid, FileLocks* locks, const Deadline& deadline);

/// Throws Error (refused) if it is empty.
void require_cuda(pid_t pid, std::span<const Member> family);

/// Of the one that is furthest from running.
ProcessState state_of(std::span<const Member> family);

}  // namespace vramp::detail
