#include "device/cuda/cuda_stream.hpp"

#include <array>
#include <vector>

#include "base/failure.hpp"
#include "device/cuda/renewable.hpp"

namespace vramp::detail {
namespace {

bool is_done(const Context& context, CUresult answer) {
  if (answer == CUDA_ERROR_NOT_READY) return false;
  context.check(answer, "finish the queued work");
  return true;
}

CUevent create_event(Context& context) {
  CUevent event = nullptr;
  context.call("create an event", &Driver::cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  return event;
}

CUstream create_stream(Context& context) {
  CUstream stream = nullptr;
  context.call("create a stream", &Driver::cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
  return stream;
}

/// For callers that cannot throw. If the handle could not be renewed, their next call fails too.
template <class Handle>
Handle handle_or_null(Renewable<Handle>& renewable) noexcept {
  Handle handle = nullptr;
  failure_of([&] { handle = renewable.get(); });
  return handle;
}

class CudaEvent final : public BackendEvent {
 public:
  explicit CudaEvent(Context& context)
      : context_(context), event_(context, create_event, &Driver::cuEventDestroy) {}

  bool done() override {
    return is_done(context_, context_.attempt(&Driver::cuEventQuery, event_.get()));
  }

  void synchronize() override {
    context_.call("finish the queued work", &Driver::cuEventSynchronize, event_.get());
  }

  void* native_handle() noexcept override { return handle_or_null(event_); }

 private:
  Context& context_;
  Renewable<CUevent> event_;
};

/// What vramp's own streams and the program's have in common.
class DriverStream : public NativeStream {
 public:
  explicit DriverStream(Context& context) : context_(context) {}

  std::optional<Capture> capture() override {
    CUstreamCaptureStatus status{};
    cuuint64_t id = 0;
    CUgraph graph = nullptr;
    context_.call("use the stream", &Driver::get_capture_info, handle(), &status, &id, &graph,
                  nullptr, nullptr);
    if (status == CU_STREAM_CAPTURE_STATUS_NONE) return std::nullopt;
    return Capture{id, status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? graph : nullptr};
  }

  std::uint64_t id() override {
    unsigned long long id = 0;
    context_.call("use the stream", &Driver::cuStreamGetId, handle(), &id);
    return id;
  }

  void copy(CopyKind kind, void* target, const void* source, std::size_t bytes) override {
    switch (kind) {
      case CopyKind::upload:
        context_.call("upload", &Driver::cuMemcpyHtoDAsync, device_pointer(target), source, bytes,
                      handle());
        break;
      case CopyKind::download:
        context_.call("download", &Driver::cuMemcpyDtoHAsync, target, device_pointer(source), bytes,
                      handle());
        break;
      case CopyKind::on_device:
        context_.call("copy", &Driver::cuMemcpyDtoDAsync, device_pointer(target),
                      device_pointer(source), bytes, handle());
        break;
    }
  }

  bool copy_together(std::span<const OneCopy> copies) override {
    if (context_.driver().copy_batch == nullptr) return false;
    std::vector<void*> targets;
    std::vector<const void*> sources;
    std::vector<std::size_t> sizes;
    for (const auto& [target, source, bytes] : copies) {
      if (bytes == 0) continue;
      targets.push_back(target);
      sources.push_back(source);
      sizes.push_back(bytes);
    }
    constexpr std::array<int, 6> kInStreamOrder{1};  // CUmemcpyAttributes.
    constexpr std::size_t kFromTheFirst = 0;
    return context_.attempt(&Driver::copy_batch, targets.data(), sources.data(), sizes.data(),
                            sizes.size(), kInStreamOrder.data(), &kFromTheFirst, 1U,
                            handle()) == CUDA_SUCCESS;
  }

  void fill(void* target, std::byte value, std::size_t bytes) override {
    context_.call("fill memory", &Driver::cuMemsetD8Async, device_pointer(target),
                  std::to_integer<unsigned char>(value), bytes, handle());
  }

  void store_word(std::atomic<std::uint64_t>& word, std::uint64_t value) override {
    context_.call("signal from a stream", &Driver::cuStreamWriteValue64, handle(),
                  seen_by_gpu(&word), value, CU_STREAM_WRITE_VALUE_DEFAULT);
  }

  void await_word(std::atomic<std::uint64_t>& word, std::uint64_t least) override {
    context_.call("hold a stream", &Driver::cuStreamWaitValue64, handle(), seen_by_gpu(&word),
                  least, CU_STREAM_WAIT_VALUE_GEQ);
  }

  void record(BackendEvent& event) override {
    context_.call("record an event", &Driver::cuEventRecord,
                  static_cast<CUevent>(event.native_handle()), handle());
  }

  void wait(BackendEvent& event) override {
    context_.call("wait for an event", &Driver::cuStreamWaitEvent, handle(),
                  static_cast<CUevent>(event.native_handle()), 0U);
  }

  bool done() override {
    return is_done(context_, context_.attempt(&Driver::cuStreamQuery, handle()));
  }

  void synchronize() override {
    context_.call("finish the queued work", &Driver::cuStreamSynchronize, handle());
  }

 private:
  virtual CUstream handle() = 0;

  CUdeviceptr seen_by_gpu(void* pinned) {
    CUdeviceptr address = 0;
    context_.call("map host memory", &Driver::cuMemHostGetDevicePointer, &address, pinned, 0U);
    return address;
  }

  Context& context_;
};

class BorrowedStream final : public DriverStream {
 public:
  BorrowedStream(Context& context, CUstream stream) : DriverStream(context), stream_(stream) {}

  void* native_handle() noexcept override { return stream_; }

 private:
  CUstream handle() override { return stream_; }

  CUstream stream_;
};

class CudaStream final : public DriverStream {
 public:
  explicit CudaStream(Context& context)
      : DriverStream(context), stream_(context, create_stream, &Driver::cuStreamDestroy) {}

  void* native_handle() noexcept override { return handle_or_null(stream_); }

 private:
  CUstream handle() override { return stream_.get(); }

  Renewable<CUstream> stream_;
};

}  // namespace

std::unique_ptr<BackendStream> make_cuda_stream(Context& context) {
  return std::make_unique<CudaStream>(context);
}

std::unique_ptr<NativeStream> borrow_cuda_stream(Context& context, CUstream stream) {
  return std::make_unique<BorrowedStream>(context, stream);
}

std::unique_ptr<BackendEvent> make_cuda_event(Context& context) {
  return std::make_unique<CudaEvent>(context);
}

void tie_to_graph(Context& context, CUgraph graph, std::function<void()> notify) {
  using Notice = std::function<void()>;
  const CUhostFn deliver = [](void* payload) {
    const std::unique_ptr<Notice> notice(static_cast<Notice*>(payload));
    if (*notice) (*notice)();
  };
  auto notice = std::make_unique<Notice>(std::move(notify));
  CUuserObject object = nullptr;
  context.call("tie memory to a graph", &Driver::cuUserObjectCreate, &object, notice.get(), deliver,
               1U, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC);
  Notice& objects_own = *notice.release();
  const CUresult result = context.attempt(&Driver::cuGraphRetainUserObject, graph, object, 1U,
                                          CU_GRAPH_USER_OBJECT_MOVE);
  if (result == CUDA_SUCCESS) return;
  objects_own = nullptr;
  context.release(&Driver::cuUserObjectRelease, object, 1U);
  context.check(result, "tie memory to a graph");
}

}  // namespace vramp::detail
