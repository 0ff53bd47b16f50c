#pragma once

#include <cuda.h>

#include "support/fault_injection.hpp"

// The driver as a program uses it, beside vramp.

#define VRAMP_QUOTED(name) #name
#define VRAMP_DRIVER(name) vramp::test::driver_function<decltype(name)>(VRAMP_QUOTED(name))

namespace vramp::test {

inline void require_success(CUresult result) {
  if (result != CUDA_SUCCESS) throw std::runtime_error("CUDA error " + std::to_string(result));
}

/// Makes the first GPU's primary context current until destruction.
class CurrentContext {
 public:
  CurrentContext() {
    require_success(VRAMP_DRIVER(cuDevicePrimaryCtxRetain)(&context_, 0));
    require_success(VRAMP_DRIVER(cuCtxPushCurrent)(context_));
  }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  ~CurrentContext() { VRAMP_DRIVER(cuCtxPopCurrent)(&context_); }

 private:
  CUcontext context_ = nullptr;
};

/// What `record` queues on `stream`, captured in the strictest mode. It needs a CurrentContext.
class CapturedGraph {
 public:
  CapturedGraph(void* stream, const std::function<void()>& record)
      : stream_(static_cast<CUstream>(stream)) {
    require_success(VRAMP_DRIVER(cuStreamBeginCapture)(stream_, CU_STREAM_CAPTURE_MODE_GLOBAL));
    EXPECT_NO_THROW(record());
    CUgraph graph = nullptr;
    require_success(VRAMP_DRIVER(cuStreamEndCapture)(stream_, &graph));
    require_success(VRAMP_DRIVER(cuGraphInstantiateWithFlags)(&executable_, graph, 0));
    require_success(VRAMP_DRIVER(cuGraphDestroy)(graph));
  }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;
  ~CapturedGraph() { VRAMP_DRIVER(cuGraphExecDestroy)(executable_); }

  void launch() const { require_success(VRAMP_DRIVER(cuGraphLaunch)(executable_, stream_)); }

 private:
  CUstream stream_;
  CUgraphExec executable_ = nullptr;
};

}  // namespace vramp::test
