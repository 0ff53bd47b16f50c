// Stream capture, graphs, and the objects that live as long as they do.

#include <utility>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

using GraphHandle = std::shared_ptr<Graph>;
using ObjectHandle = std::shared_ptr<void>;

GraphHandle& graph_of(void* handle) { return *static_cast<GraphHandle*>(handle); }

CUresult destroy_graph(void* handle) {
  return call(Needs::context_and_never_fails, [&] {
    delete &graph_of(handle);
    return CUDA_SUCCESS;
  });
}

}  // namespace

void require_allowed_beside_captures() {
  require(state().captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
          "this call needs the relaxed mode while a stream is capturing");
}

}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  return call(Needs::context_and_never_fails, [&] {
    static std::uint64_t last = 0;
    live_stream(stream).capture = new GraphHandle(std::make_shared<Graph>());
    (*stream->capture)->capture_id = ++last;
    ++state().captures;
    return CUDA_SUCCESS;
  });
}

extern "C" CUresult begin_recapture(CUstream stream,
                                    CUstreamCaptureMode mode) asm("cuStreamBeginRecaptureToGraph");

CUresult begin_recapture(CUstream stream, CUstreamCaptureMode mode) {
  return cuStreamBeginCapture(stream, mode);
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  return call(Needs::context_and_never_fails, [&] {
    *graph = reinterpret_cast<CUgraph>(std::exchange(live_stream(stream).capture, nullptr));
    --state().captures;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  return call(Needs::context_and_never_fails, [&] {
    *status = live_stream(stream).capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                     : CU_STREAM_CAPTURE_STATUS_NONE;
    return CUDA_SUCCESS;
  });
}

extern "C" CUresult cuStreamGetCaptureInfo_v2(CUstream stream, CUstreamCaptureStatus* status,
                                              cuuint64_t* id, CUgraph* graph,
                                              const CUgraphNode** /*nodes*/, size_t* /*count*/) {
  return call(Needs::context, [&] {
    GraphHandle* capture = live_stream(stream).capture;
    *status = capture != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    *id = capture != nullptr ? (*capture)->capture_id : 0;
    *graph = reinterpret_cast<CUgraph>(capture);
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* executable, CUgraph graph,
                                     unsigned long long /*flags*/) {
  return call(Needs::context_and_never_fails, [&] {
    *executable = reinterpret_cast<CUgraphExec>(new GraphHandle(graph_of(graph)));
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphLaunch(CUgraphExec executable, CUstream stream) {
  return call(Needs::context_and_never_fails, [&] {
    add_step(stream, [graph = graph_of(executable)] {
      for (const auto& step : graph->steps) step();
    });
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphDestroy(CUgraph graph) { return destroy_graph(graph); }
CUresult cuGraphExecDestroy(CUgraphExec executable) { return destroy_graph(executable); }

CUresult cuUserObjectCreate(CUuserObject* object, void* payload, CUhostFn destroy,
                            unsigned references, unsigned /*flags*/) {
  return call(Needs::context, [&] {
    require(references == 1, "the fake counts one reference");
    ++state().pools_and_user_objects;
    *object = reinterpret_cast<CUuserObject>(new ObjectHandle(payload, [destroy](void* held) {
      --state().pools_and_user_objects;
      destroy(held);
    }));
    return CUDA_SUCCESS;
  });
}

CUresult cuUserObjectRelease(CUuserObject object, unsigned /*count*/) {
  return call(Needs::context_and_never_fails, [&] {
    delete reinterpret_cast<ObjectHandle*>(object);
    return CUDA_SUCCESS;
  });
}

CUresult cuGraphRetainUserObject(CUgraph graph, CUuserObject object, unsigned /*count*/,
                                 unsigned flags) {
  return call(Needs::context, [&] {
    require(flags == CU_GRAPH_USER_OBJECT_MOVE, "the fake only moves references");
    const std::unique_ptr<ObjectHandle> moved(reinterpret_cast<ObjectHandle*>(object));
    graph_of(graph)->user_objects.push_back(*moved);
    return CUDA_SUCCESS;
  });
}
