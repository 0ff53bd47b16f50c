// The program's graph captures, which the gate must not interrupt.

#include "interpose/hook.hpp"
#include "program/captures.hpp"

namespace vramp::detail {
namespace {

CUresult hook_begin_capture(const DriverCall& call) {
  auto& captures = process_local<Captures>();
  const WriterLock lock(captures.beginning);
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

}  // namespace vramp::detail
