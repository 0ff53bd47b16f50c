// The program's interprocess events. Those that vramp keeps are in device/cuda/program_events.hpp,
// and the rest are the driver's.

#include <cstdio>

#include "base/text.hpp"
#include "device/cuda/program_events.hpp"
#include "device/waiting.hpp"
#include "interpose/hook.hpp"

namespace vramp::detail {
namespace {

constexpr unsigned kInterprocessFlags = CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING;

std::optional<ProgramEvent> event_at(const DriverCall& call, std::size_t position) {
  return find_program_event(call.argument<CUevent>(position));
}

/// The driver would see only the ordinary event, and the other process would wait for nothing.
CUresult refuse_shared_event(std::string_view use, CUresult answer) {
  std::fputs(
      text("vramp: an interprocess CUDA event cannot be used {}. Start the process that "
           "makes it with `vramp run --legacy-ipc`, which leaves such events to the driver.\n",
           use)
          .c_str(),
      stderr);
  return answer;
}

/// Returns an ordinary event to the program, which stands for the shared one that `get_shared`
/// makes or opens.
template <class GetShared>
CUresult give_event(const DriverCall& call, unsigned flags, GetShared get_shared) {
  if (call.argument(0) == 0) return CUDA_ERROR_INVALID_VALUE;
  CUevent ordinary = nullptr;
  const CUresult created = started_driver().cuEventCreate(&ordinary, flags);
  if (created != CUDA_SUCCESS) return created;
  std::unique_ptr<CUevent_st, decltype(&cuEventDestroy)> owner(ordinary,
                                                               started_driver().cuEventDestroy);
  auto found = get_shared();
  if (const auto* refusal = std::get_if<CUresult>(&found)) return *refusal;
  std::get<ProgramEvent>(found).context = current_context();
  add_program_event(ordinary, std::get<ProgramEvent>(found));
  call.result<CUevent>() = owner.release();
  return CUDA_SUCCESS;
}

CUresult hook_create_event(const DriverCall& call) {
  const auto flags = call.argument<unsigned>(1);
  if ((flags & kInterprocessFlags) != kInterprocessFlags || !are_program_events_allowed())
    return call.proceed();
  return give_event(call, flags & ~unsigned{CU_EVENT_INTERPROCESS}, make_program_event);
}

CUresult hook_destroy_event(const DriverCall& call) {
  // The entry goes first, since another thread may get the same value as soon as it is free.
  remove_program_event(call.argument<CUevent>(0));
  return end_object(call);
}

CUresult hook_get_event_handle(const DriverCall& call) {
  const auto event = event_at(call, 1);
  if (!event) return note_obstacle_after(call, call.argument(1), kSharedEvent, Owner::context);
  if (call.argument(0) == 0) return CUDA_ERROR_INVALID_VALUE;
  call.result<CUipcEventHandle>() = handle_for(*event);
  return CUDA_SUCCESS;
}

CUresult hook_open_event_handle(const DriverCall& call) {
  const auto handle = call.on_stack<CUipcEventHandle>();
  if (is_vramps_handle(handle)) {
    return give_event(call, CU_EVENT_DISABLE_TIMING, [&] { return open_program_event(handle); });
  }
  if (call.argument(0) == 0) return call.proceed();
  return note_obstacle_after(call, call.result(), kSharedEvent, Owner::context);
}

/// Calls `queue` with the current GPU, unless the stream is being captured.
template <class Queue>
CUresult queue_unless_captured(CUstream stream, Queue queue) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  const CUresult result = started_driver().cuStreamIsCapturing(stream, &status);
  if (result != CUDA_SUCCESS) return result;
  if (status != CU_STREAM_CAPTURE_STATUS_NONE)
    return refuse_shared_event("in a graph", CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
  Device* const gpu = gpu_of_current_context();
  return gpu != nullptr ? queue(*gpu) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult hook_record_event(const DriverCall& call) {
  const auto event = event_at(call, 0);
  if (!event) return call.proceed();
  return queue_unless_captured(call.stream(1), [&](Device& gpu) {
    const CUresult result = call.proceed();  // The driver checks the arguments.
    return result == CUDA_SUCCESS ? event->record_on(gpu, call.stream(1)) : result;
  });
}

CUresult hook_wait_for_event(const DriverCall& call) {
  const auto event = event_at(call, 1);
  if (!event) return call.proceed();
  return queue_unless_captured(call.stream(0), [&](Device& gpu) {
    // The only other flag is for a capture.
    if (call.argument<unsigned>(2) != CU_EVENT_WAIT_DEFAULT) return CUDA_ERROR_INVALID_VALUE;
    return event->wait_on(gpu, call.stream(0));
  });
}

/// The driver is asked too, since a context that has failed will never finish its records.
CUresult query_record(const DriverCall& call, EventTable::Point point) {
  const CUresult result = started_driver().cuEventQuery(call.argument<CUevent>(0));
  if (result != CUDA_SUCCESS && result != CUDA_ERROR_NOT_READY) return result;
  return point.has_passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult hook_query_event(const DriverCall& call) {
  const auto event = event_at(call, 0);
  return event ? query_record(call, event->last_record()) : call.proceed();
}

/// This process's own work had finished before it fell asleep.
std::optional<CUresult> answer_event_query(const DriverCall& call) {
  const auto event = event_at(call, 0);
  return !event || event->last_record().has_passed() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult hook_synchronize_event(const DriverCall& call) {
  const auto event = event_at(call, 0);
  if (!event) return call.proceed();
  const EventTable::Point point = event->last_record();  // A later one is not waited for.
  CUresult result = CUDA_SUCCESS;
  const auto is_over = [&] {
    result = query_record(call, point);
    return result != CUDA_ERROR_NOT_READY;
  };
  poll_until(is_over, "a shared event", {});
  return result;
}

CUresult refuse_or_proceed(const DriverCall& call, CUevent event, std::string_view use) {
  return find_program_event(event) ? refuse_shared_event(use, CUDA_ERROR_NOT_SUPPORTED)
                                   : call.proceed();
}

CUresult hook_event_of_context(const DriverCall& call) {
  return refuse_or_proceed(call, call.argument<CUevent>(1), "for a whole context");
}

/// The event is the argument at `Position`.
template <std::size_t Position>
CUresult hook_event_node(const DriverCall& call) {
  return refuse_or_proceed(call, call.argument<CUevent>(Position), "in a graph");
}

/// The parameters of a node of any type are the argument at `Position`.
template <std::size_t Position>
CUresult hook_any_node(const DriverCall& call) {
  const auto* const node = call.argument<const CUgraphNodeParams*>(Position);
  CUevent event = nullptr;
  if (node != nullptr && node->type == CU_GRAPH_NODE_TYPE_EVENT_RECORD)
    event = node->eventRecord.event;
  if (node != nullptr && node->type == CU_GRAPH_NODE_TYPE_WAIT_EVENT) event = node->eventWait.event;
  return refuse_or_proceed(call, event, "in a graph");
}

constexpr std::array kEventHooks{
    Hook{"cuEventCreate", hook_create_event},
    Hook{"cuEventDestroy", hook_destroy_event},
    Hook{"cuEventDestroy_v2", hook_destroy_event},
    Hook{"cuIpcGetEventHandle", hook_get_event_handle},
    Hook{"cuIpcOpenEventHandle", hook_open_event_handle},
    Hook{"cuEventRecord", hook_record_event},
    Hook{"cuEventRecordWithFlags", hook_record_event},
    Hook{"cuStreamWaitEvent", hook_wait_for_event},
    Hook{"cuEventQuery", hook_query_event, answer_event_query},
    Hook{"cuEventSynchronize", hook_synchronize_event},

    Hook{"cuCtxRecordEvent", hook_event_of_context},
    Hook{"cuCtxWaitEvent", hook_event_of_context},
    Hook{"cuGreenCtxRecordEvent", hook_event_of_context},
    Hook{"cuGreenCtxWaitEvent", hook_event_of_context},
    Hook{"cuGraphAddEventRecordNode", hook_event_node<4>},
    Hook{"cuGraphAddEventWaitNode", hook_event_node<4>},
    Hook{"cuGraphEventRecordNodeSetEvent", hook_event_node<1>},
    Hook{"cuGraphEventWaitNodeSetEvent", hook_event_node<1>},
    Hook{"cuGraphExecEventRecordNodeSetEvent", hook_event_node<2>},
    Hook{"cuGraphExecEventWaitNodeSetEvent", hook_event_node<2>},
    Hook{"cuGraphAddNode", hook_any_node<4>},
    Hook{"cuGraphAddNode_v2", hook_any_node<5>},
    Hook{"cuGraphAddNode_v3", hook_any_node<5>},
    Hook{"cuGraphNodeSetParams", hook_any_node<1>},
    Hook{"cuGraphNodeSetParams_v2", hook_any_node<1>},
    Hook{"cuGraphExecNodeSetParams", hook_any_node<2>},
};

}  // namespace

std::span<const Hook> event_hooks() { return kEventHooks; }

}  // namespace vramp::detail
