#pragma once

#include <cstdint>
#include <vector>

#include "vramp/deadline.hpp"

// Takes this process's shares through a suspension, by the rules of device/share_table.hpp. Each
// function does nothing in a process that has none. Those that take a deadline are for a thread
// that is exempt from the closed gate.

namespace vramp::detail {

/// The numbers of its tables. Processes that have one in common are one group.
std::vector<std::uint64_t> share_ties();

/// Call it whenever the process has become parked, or has failed to wake.
void note_parked_to_sharers() noexcept;

/// Waits until the others are parked too, sees that the bytes are saved, and lets go of the memory.
/// If it throws, some of the memory may be left, and nothing is lost.
void detach_shares(const Deadline& deadline);

/// Makes the memory that this process owns again, takes the rest from its owners, and maps it all.
void attach_shares(const Deadline& deadline);

/// Call it after that. When it returns, all members have the same memory, and the process may run.
void await_sharers(const Deadline& deadline);

/// Whether another member is waking, and so waits for this one.
bool is_awaited_by_sharers();

/// Takes over the detached shares whose owners have gone, so that their room counts for this
/// process.
void adopt_orphaned_shares();

}  // namespace vramp::detail
