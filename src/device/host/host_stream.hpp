#pragma once

#include <memory>
#include <vector>

#include "base/mutex.hpp"
#include "device/backend.hpp"
#include "device/stream_pause.hpp"

namespace vramp::detail {

class WorkQueue;

/// Makes the host's streams, and knows their queues, those of destroyed streams too.
class HostStreams {
 public:
  std::unique_ptr<BackendStream> create();

  /// Waits for the work queued so far on all of them.
  void drain();

 private:
  Mutex mutex_;
  std::vector<std::weak_ptr<WorkQueue>> queues_ GUARDED_BY(mutex_);
};

std::unique_ptr<BackendEvent> make_host_event();
std::unique_ptr<StreamPause> pause_host_stream(BackendStream& stream);

}  // namespace vramp::detail
