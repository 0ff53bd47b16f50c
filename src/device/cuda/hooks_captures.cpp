// The program's graph captures, which the gate must not interrupt.

#include <map>
#include <shared_mutex>
#include <thread>

#include "device/cuda/hook.hpp"
#include "device/gate.hpp"

namespace vramp::detail {
namespace {

struct Captures {
  /// A thread's default stream has the same handle in every thread.
  using Key = std::pair<CUstream, std::thread::id>;

  std::shared_mutex beginning;
  std::mutex mutex;
  std::map<Key, CUcontext> open;

  void set(CUstream stream, bool capturing) {
    const Key key{stream,
                  stream == CU_STREAM_PER_THREAD ? std::this_thread::get_id() : std::thread::id()};
    auto* const context = capturing ? current_context() : nullptr;
    const std::scoped_lock lock(mutex);
    if (capturing ? open.emplace(key, context).second : open.erase(key) > 0)
      set_open_captures(open.size());
  }
};

CUresult hook_begin_capture(const DriverCall& call) {
  auto& captures = process_local<Captures>();
  const std::scoped_lock lock(captures.beginning);
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS) captures.set(call.stream(0), true);
  return result;
}

CUresult hook_end_capture(const DriverCall& call) {
  const CUresult result = call.proceed();
  auto* const stream = call.stream(0);
  // Most failures end the capture too.
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_INITIALIZED)
    started_driver().cuStreamIsCapturing(stream, &status);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) process_local<Captures>().set(stream, false);
  return result;
}

CUresult hook_destroy_stream(const DriverCall& call) {
  process_local<Captures>().set(call.stream(0), false);
  return call.proceed();
}

constexpr std::array kCaptureHooks{
    Hook{"cuStreamBeginCapture", hook_begin_capture},
    Hook{"cuStreamBeginCapture_v2", hook_begin_capture},
    Hook{"cuStreamBeginCaptureToGraph", hook_begin_capture},
    Hook{"cuStreamBeginRecaptureToGraph", hook_begin_capture},
    Hook{"cuStreamEndCapture", hook_end_capture},
    Hook{"cuStreamDestroy", hook_destroy_stream},
    Hook{"cuStreamDestroy_v2", hook_destroy_stream},
};

}  // namespace

std::span<const Hook> capture_hooks() { return kCaptureHooks; }

void forget_captures_in(CUcontext context) {
  auto& captures = process_local<Captures>();
  const std::scoped_lock lock(captures.mutex);
  std::erase_if(captures.open, [&](const auto& entry) { return entry.second == context; });
  set_open_captures(captures.open.size());
}

bool outside_captures(const std::function<void()>& step) {
  auto& captures = process_local<Captures>();
  const std::shared_lock none_begins(captures.beginning);
  if (const std::scoped_lock lock(captures.mutex); !captures.open.empty()) return false;
  step();
  return true;
}

}  // namespace vramp::detail
