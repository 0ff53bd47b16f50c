#pragma once

#include <functional>
#include <future>
#include <string>

#include "model/open_checkpoint.hpp"
#include "protocol/protocol.hpp"

// Whether a bundle's files could give its bytes back.

namespace vramp::detail {

/// The files that `storage` was loaded from. Throws Error (file_changed) if they have changed or
/// gone, and the error itself if something else, which may pass, kept them from being read.
OpenCheckpoint reopen_files(const StorageRecord& storage);

struct FileCheck {
  enum class State {
    unchanged,
    superseded,  ///< They are unchanged, but the path that the user gave leads to others now.
    changed,
    unreadable,
  };

  State state = State::unchanged;
  std::string cause{};  ///< Why the files are unreadable.
};

/// Tries reopen_files() on a thread of its own, since opening a file can block for ever. That
/// thread calls `when_done` once the result is there. Dropping the future does not wait for it. An
/// empty `source` is not looked at.
std::future<FileCheck> start_file_check(
    StorageRecord storage, std::string source, const std::function<void()>& when_done = [] {});

inline bool has_ended(const std::future<FileCheck>& check) {
  return check.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
}

}  // namespace vramp::detail
