// Streams, events and copies. Work runs as late as it may: when something waits for it.

#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <thread>
#include <utility>

#include "doubles/fake_state.hpp"

struct CUevent_st {
  std::shared_ptr<fake_cuda::Queue> queue = std::make_shared<fake_cuda::Queue>();
  std::size_t position = 0;
  int gpu = fake_cuda::current_gpu();
  bool is_interprocess = false;
  bool is_shared = false;
};

namespace fake_cuda {
namespace {

constexpr auto kRead = CU_MEM_ACCESS_FLAGS_PROT_READ;
constexpr auto kWrite = CU_MEM_ACCESS_FLAGS_PROT_READWRITE;

template <class Object>
Object& live(Object* object) {
  require(state().streams_and_events.contains(object), "the stream or event is live");
  require(object->gpu == current_gpu(), "the stream or event is of the current context");
  return *object;
}

/// As with the real driver, a new stream often has the handle of one that was destroyed.
template <class Object>
std::vector<void*>& unused_storage() {
  static auto* const unused = new std::vector<void*>;
  return *unused;
}

template <class Object>
void* storage() {
  auto& unused = unused_storage<Object>();
  if (unused.empty()) return operator new(sizeof(Object));
  void* last = unused.back();
  unused.pop_back();
  return last;
}

CUstream_st& running(CUstream stream) {
  require(live_stream(stream).capture == nullptr,
          "a capturing stream is not examined, waited for or given events");
  return live_stream(stream);
}

template <class Object>
CUresult create(Object** out) {
  return call(Needs::context, [&] {
    *out = new (storage<Object>()) Object;
    state().streams_and_events.emplace(*out, current_gpu());
    std::erase_if(state().queues,
                  [](const auto& queue) { return queue.use_count() == 1 && queue->steps.empty(); });
    state().queues.push_back((*out)->queue);
    return CUDA_SUCCESS;
  });
}

template <class Object>
CUresult destroy(Object* object) {
  return call(Needs::context_and_never_fails, [&] {
    state().streams_and_events.erase(&live(object));
    object->~Object();
    unused_storage<Object>().push_back(object);
    return CUDA_SUCCESS;
  });
}

CUresult enqueue(CUstream stream, const std::function<void()>& step) {
  return call(Needs::context, [&] {
    add_step(stream, step);
    return CUDA_SUCCESS;
  });
}

std::atomic<std::uint64_t> pageable_bytes{0};

CUresult enqueue_copy(CUstream stream, const void* on_host, std::size_t bytes,
                      const std::function<void()>& step) {
  return call(Needs::context, [&] {
    if (on_host == nullptr) return CUDA_ERROR_INVALID_VALUE;
    if (!is_pinned(on_host)) {
      pageable_bytes += bytes;
    } else if (const auto* const start = static_cast<const char*>(on_host);
               state().pinned.upper_bound(start) != state().pinned.lower_bound(start + bytes) &&
               bytes > 0) {
      return CUDA_ERROR_INVALID_VALUE;  // It runs from one registered range into the next.
    }
    add_step(stream, step);
    return CUDA_SUCCESS;
  });
}

/// Each query moves the work on by a step, so that polling ends.
CUresult query(Queue& queue, std::size_t position) {
  if (queue.finished >= position) return CUDA_SUCCESS;
  queue.run_until(queue.finished + 1);
  return CUDA_ERROR_NOT_READY;
}

/// By GPU and thread; a GPU's legacy stream has no thread.
std::map<std::pair<int, std::thread::id>, CUstream_st>& default_streams() {
  static auto* const all = new std::map<std::pair<int, std::thread::id>, CUstream_st>;
  return *all;
}

}  // namespace

// These two go through the memory's file, which spares a sanitizer the shadow of all GPU memory.
// And pinned pages outlast their file's truncation, so a source that is gone must not raise SIGBUS.
void write_device(CUdeviceptr target, const char* source, std::size_t bytes) {
  visit_device_range(target, bytes, kWrite, [&](char* view, std::size_t done, std::size_t count) {
    const Memory& memory = *mapping_around(target + done)->second.memory;
    const ssize_t written = pwrite(memory.fd, source + done, count, view - memory.shadow);
    require(std::cmp_equal(written, count) || is_pinned(source), "an upload's source can be read");
  });
}

void read_device(char* target, CUdeviceptr source, std::size_t bytes) {
  visit_device_range(source, bytes, kRead, [&](char* view, std::size_t done, std::size_t count) {
    const Memory& memory = *mapping_around(source + done)->second.memory;
    require(std::cmp_equal(pread(memory.fd, target + done, count, view - memory.shadow), count),
            "a download's target can be written");
  });
}

void forget_default_streams(int gpu) {
  std::erase_if(default_streams(), [&](const auto& entry) { return entry.first.first == gpu; });
}

bool is_pinned(const void* address) {
  const auto* const byte = static_cast<const char*>(address);
  const auto after = state().pinned.upper_bound(byte);
  return after != state().pinned.begin() &&
         byte < std::prev(after)->first + std::prev(after)->second;
}

CUstream_st& live_stream(CUstream stream) {
  if (stream != nullptr && stream != CU_STREAM_PER_THREAD) return live(stream);
  const auto thread = stream != nullptr ? std::this_thread::get_id() : std::thread::id();
  const auto [entry, made] = default_streams().try_emplace({current_gpu(), thread});
  if (made) state().queues.push_back(entry->second.queue);
  return entry->second;
}

void add_step(CUstream stream, const std::function<void()>& step) {
  const CUstream_st& target = live_stream(stream);
  if (target.capture != nullptr) {
    (*target.capture)->steps.push_back(step);
  } else {
    target.queue->steps.push_back(step);
  }
}

void Queue::run_until(std::size_t position) {
  while (finished < position) {
    steps.front()();
    steps.pop_front();
    ++finished;
  }
}

}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) { return create(stream); }
CUresult cuStreamDestroy(CUstream stream) { return destroy(stream); }

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  const CUresult result = create(event);
  if (result == CUDA_SUCCESS) (*event)->is_interprocess = (flags & CU_EVENT_INTERPROCESS) != 0;
  return result;
}

CUresult cuEventDestroy(CUevent event) {
  if (const std::scoped_lock lock(state().mutex);
      state().streams_and_events.contains(event) && event->is_shared) {
    state().traits.extract("imported");
    publish_own_memory();
  }
  return destroy(event);
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr target, const void* source, size_t bytes, CUstream stream) {
  // The real driver has read pageable memory by the time that it returns.
  if (source != nullptr && bytes > 0)
    std::ignore = char{*static_cast<const volatile char*>(source)};
  return enqueue_copy(stream, source, bytes,
                      [=] { write_device(target, static_cast<const char*>(source), bytes); });
}

CUresult cuMemcpyDtoHAsync(void* target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return enqueue_copy(stream, target, bytes,
                      [=] { read_device(static_cast<char*>(target), source, bytes); });
}

// For tests: how much the driver has been asked to copy to or from memory that is not pinned.
extern "C" CUresult fake_pageable_bytes(std::uint64_t* bytes) {
  *bytes = pageable_bytes;
  return CUDA_SUCCESS;
}

// Only CUDA 13's header declares it.
extern "C" CUresult copy_batch(void* const* targets, const void* const* sources,
                               const size_t* sizes, size_t count, const void* /*attributes*/,
                               const size_t* /*starts*/, size_t /*kinds*/,
                               CUstream stream) asm("cuMemcpyBatchAsync_v2");

CUresult copy_batch(void* const* targets, const void* const* sources, const size_t* sizes,
                    size_t count, const void* /*attributes*/, const size_t* /*starts*/,
                    size_t /*kinds*/, CUstream stream) {
  return call(Needs::context, [&] {
    if (count == 0) return CUDA_ERROR_INVALID_VALUE;
    while (count-- > 0) {  // No order is promised.
      add_step(stream, [target = static_cast<char*>(targets[count]),
                        source = static_cast<const char*>(sources[count]), bytes = sizes[count]] {
        if (is_pinned(source)) {
          write_device(reinterpret_cast<CUdeviceptr>(target), source, bytes);
        } else {
          read_device(target, reinterpret_cast<CUdeviceptr>(source), bytes);
        }
      });
    }
    return CUDA_SUCCESS;
  });
}

CUresult cuMemsetD8Async(CUdeviceptr target, unsigned char value, size_t bytes, CUstream stream) {
  return enqueue(stream, [=] {
    visit_device_range(
        target, bytes, kWrite, [&](char* view, std::size_t /*done*/, std::size_t count) {
          // Whole chunks of zeros are holes in the memory's file, which cost nothing.
          if (value != 0 || count % kGranularity != 0 || madvise(view, count, MADV_REMOVE) != 0)
            std::memset(view, value, count);
        });
  });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  return call(Needs::context, [&] {
    live(event).queue = running(stream).queue;
    event->position = event->queue->end();
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcGetEventHandle(CUipcEventHandle* handle, CUevent event) {
  return call(Needs::context, [&] {
    if (!state().streams_and_events.contains(event) || !event->is_interprocess)
      return CUDA_ERROR_INVALID_HANDLE;
    std::strcpy(handle->reserved, "fake event");
    // The real driver has not been tried with one. It loses a process with shared memory.
    if (!std::exchange(event->is_shared, true)) state().traits.insert("imported");
    publish_own_memory();
    return CUDA_SUCCESS;
  });
}

CUresult cuIpcOpenEventHandle(CUevent* event, CUipcEventHandle handle) {
  if (std::strcmp(handle.reserved, "fake event") != 0) return CUDA_ERROR_INVALID_HANDLE;
  const CUresult result = cuEventCreate(event, CU_EVENT_INTERPROCESS);
  return result == CUDA_SUCCESS ? cuIpcGetEventHandle(&handle, *event) : result;
}

CUresult cuCtxRecordEvent(CUcontext /*context*/, CUevent event) {
  return call(Needs::context, [&] {
    require(state().captures == 0, "the context is not waited for during a capture");
    std::vector<std::pair<std::shared_ptr<Queue>, std::size_t>> ends;
    for (const auto& queue : state().queues) ends.emplace_back(queue, queue->end());
    live(event).queue = std::make_shared<Queue>();
    event->queue->steps.emplace_back([ends] {
      for (const auto& [queue, end] : ends) queue->run_until(end);
    });
    event->position = 1;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return call(Needs::context, [&] {
    running(stream).queue->steps.emplace_back(
        [point = live(event)] { point.queue->run_until(point.position); });
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetId(CUstream stream, unsigned long long* id) {
  return call(Needs::context, [&] {
    static std::uint64_t last = 0;
    if (running(stream).id == 0) running(stream).id = ++last;
    *id = running(stream).id;
    return CUDA_SUCCESS;
  });
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  CUdevice ordinal = 0;
  const CUresult found = call(Needs::start, [&] {
    if (!state().streams_and_events.contains(stream)) return CUDA_ERROR_INVALID_HANDLE;
    ordinal = state().visible.at(0) == stream->gpu ? 0 : 1;
    return CUDA_SUCCESS;
  });
  return found != CUDA_SUCCESS ? found : cuDevicePrimaryCtxRetain(context, ordinal);
}

CUresult cuStreamQuery(CUstream stream) {
  return call(Needs::context,
              [&] { return query(*running(stream).queue, running(stream).queue->end()); });
}

CUresult cuEventQuery(CUevent event) {
  return call(Needs::context, [&] {
    require_allowed_beside_captures();
    if (std::chrono::steady_clock::now() < state().busy_until || !state().collectives.empty())
      return CUDA_ERROR_NOT_READY;
    return query(*live(event).queue, event->position);
  });
}

CUresult cuStreamSynchronize(CUstream stream) {
  await_collectives();
  return call(Needs::context, [&] {
    running(stream).queue->run_until(running(stream).queue->end());
    return CUDA_SUCCESS;
  });
}

CUresult cuEventSynchronize(CUevent event) {
  return call(Needs::context, [&] {
    require_allowed_beside_captures();
    live(event).queue->run_until(event->position);
    return CUDA_SUCCESS;
  });
}

CUresult cuCtxSynchronize() {
  return call(Needs::context_and_never_fails, [] {
    require(state().captures == 0, "the context is not waited for during a capture");
    for (const auto& queue : state().queues) queue->run_until(queue->end());
    state().busy_until = {};
    return CUDA_SUCCESS;
  });
}
