#include "device/cuda/cuda_stream.hpp"

namespace vramp::detail {
namespace {

bool is_done(const Context& context, CUresult answer) {
  if (answer == CUDA_ERROR_NOT_READY) return false;
  context.check(answer, "finish the queued work");
  return true;
}

class CudaEvent final : public BackendEvent {
 public:
  explicit CudaEvent(Context& context) : context_(context) {
    context_.call("create an event", &Driver::cuEventCreate, &event_, CU_EVENT_DISABLE_TIMING);
  }
  ~CudaEvent() override { context_.release(&Driver::cuEventDestroy, event_); }

  bool done() override {
    return is_done(context_, context_.attempt(&Driver::cuEventQuery, event_));
  }

  void synchronize() override {
    context_.call("finish the queued work", &Driver::cuEventSynchronize, event_);
  }

  void* native_handle() noexcept override { return event_; }

 private:
  Context& context_;
  CUevent event_ = nullptr;
};

class CudaStream final : public BackendStream {
 public:
  explicit CudaStream(Context& context) : context_(context) {
    context_.call("create a stream", &Driver::cuStreamCreate, &stream_, CU_STREAM_NON_BLOCKING);
  }
  ~CudaStream() override { context_.release(&Driver::cuStreamDestroy, stream_); }

  void copy(CopyKind kind, void* target, const void* source, std::size_t bytes) override {
    switch (kind) {
      case CopyKind::upload:
        context_.call("upload", &Driver::cuMemcpyHtoDAsync, device_pointer(target), source, bytes,
                      stream_);
        break;
      case CopyKind::download:
        context_.call("download", &Driver::cuMemcpyDtoHAsync, target, device_pointer(source), bytes,
                      stream_);
        break;
      case CopyKind::on_device:
        context_.call("copy", &Driver::cuMemcpyDtoDAsync, device_pointer(target),
                      device_pointer(source), bytes, stream_);
        break;
    }
  }

  void fill(void* target, std::byte value, std::size_t bytes) override {
    context_.call("fill memory", &Driver::cuMemsetD8Async, device_pointer(target),
                  std::to_integer<unsigned char>(value), bytes, stream_);
  }

  void record(BackendEvent& event) override {
    context_.call("record an event", &Driver::cuEventRecord,
                  static_cast<CUevent>(event.native_handle()), stream_);
  }

  void wait(BackendEvent& event) override {
    context_.call("wait for an event", &Driver::cuStreamWaitEvent, stream_,
                  static_cast<CUevent>(event.native_handle()), 0U);
  }

  bool done() override {
    return is_done(context_, context_.attempt(&Driver::cuStreamQuery, stream_));
  }

  void synchronize() override {
    context_.call("finish the queued work", &Driver::cuStreamSynchronize, stream_);
  }

  void* native_handle() noexcept override { return stream_; }

 private:
  Context& context_;
  CUstream stream_ = nullptr;
};

}  // namespace

std::unique_ptr<BackendStream> make_cuda_stream(Context& context) {
  return std::make_unique<CudaStream>(context);
}

std::unique_ptr<BackendEvent> make_cuda_event(Context& context) {
  return std::make_unique<CudaEvent>(context);
}

}  // namespace vramp::detail
