#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/descriptor.hpp"

// CRIU saves and restores all of a process tree but its GPU state. Each function throws Error
// (refused) with CRIU's own complaints.

namespace vramp::detail {

/// Returns its version. Throws unless CRIU 4 is on PATH and this process has the privileges for it.
std::string require_criu();

/// Throws if the kernel lacks anything that CRIU or a restore needs.
void require_kernel_for_criu();

/// The tree is stopped, and stays so. `externals` name the files and sockets that it leaves out.
void criu_dump(pid_t root, const std::filesystem::path& folder,
               const std::vector<std::string>& externals);

/// The tree comes back stopped, with its root as a child of the calling thread, and its monotonic
/// clock at `monotonic_ns`. `replacements` has a descriptor for each file, pipe and socket that
/// CRIU is not to make itself.
void criu_restore(const std::filesystem::path& folder,
                  const std::map<std::string, int>& replacements, std::int64_t monotonic_ns);

/// As that process sees it.
std::int64_t monotonic_clock_of(pid_t pid);

}  // namespace vramp::detail
