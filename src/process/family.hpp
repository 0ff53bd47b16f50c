#pragma once

#include <vector>

#include "process/turns.hpp"
#include "vramp/process.hpp"

namespace vramp::detail {

struct Member {
  Process process;
  ProcessState state;
};

/// The process and its descendants that have started CUDA, by pid; never the caller, which may be
/// one. With `turns`, each is taken before its state is read. Throws Error (refused) if there is
/// none.
std::vector<Member> cuda_family(pid_t pid, Turns* turns, const Deadline& deadline);

}  // namespace vramp::detail
