#pragma once

#include <filesystem>
#include <string_view>

#include "base/descriptor.hpp"
#include "base/fields.hpp"

// A guard is a process that keeps one file's contents for all of the user's processes that have
// left parked bytes in it. It holds a lease on the file, so the kernel makes a writer wait, and
// then it makes one copy for all of them. It is a process of its own so that it also serves one
// that is stopped, and so that the lease's signal reaches no program.
//
// A client only connects and listens. It gets a GuardNotice once it is covered, and another with
// the copy's descriptor before a writer is let in. The first has the descriptor that holds the
// lease, so a writer waits even if the guard is killed.

namespace vramp::detail {

/// Starts the keeper's program as a guard. The file's path follows.
inline constexpr std::string_view kGuardArgument = "--guard";

struct GuardNotice {
  static constexpr RecordKind kKind = RecordKind::guard_notice;

  static auto fields(auto& /*self*/) { return std::tuple(); }
};

/// The abstract socket of the guard of that file.
std::filesystem::path guard_address(const Descriptor& file);

}  // namespace vramp::detail
