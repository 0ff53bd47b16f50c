#pragma once

namespace vramp::detail {

/// An NVTX range in the domain "vramp", on this thread, until destruction. Without a profiler it
/// costs a few nanoseconds.
class TraceRange {
 public:
  explicit TraceRange(const char* name) noexcept;
  TraceRange(const TraceRange&) = delete;
  TraceRange& operator=(const TraceRange&) = delete;
  ~TraceRange();
};

}  // namespace vramp::detail
