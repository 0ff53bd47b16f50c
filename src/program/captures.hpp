#pragma once

#include <functional>
#include <map>
#include <thread>

#include "base/mutex.hpp"
#include "device/gate.hpp"
#include "program/contexts.hpp"

namespace vramp::detail {

/// The graph captures that are open, which the gate must not interrupt.
struct Captures {
  /// A thread's default stream has the same handle in every thread.
  using Key = std::pair<CUstream, std::thread::id>;

  SharedMutex beginning;  // It guards no member: while it is shared, no capture begins.
  Mutex mutex;
  std::map<Key, CUcontext> open GUARDED_BY(mutex);

  void set(CUstream stream, bool capturing) {
    const Key key{stream,
                  stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
    auto* const context = capturing ? current_context() : nullptr;
    const MutexLock lock(mutex);
    if (capturing ? open.emplace(key, context).second : open.erase(key) > 0)
      set_open_captures(open.size());
  }
};

void forget_captures_in(CUcontext context);

/// Calls `step` unless a graph is being captured, and lets no capture begin meanwhile.
bool outside_captures(const std::function<void()>& step);

}  // namespace vramp::detail
