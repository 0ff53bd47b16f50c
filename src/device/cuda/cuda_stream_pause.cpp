#include "device/cuda/cuda_stream_pause.hpp"

#include <array>
#include <deque>
#include <thread>

#include "base/mutex.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/kernel_module.hpp"
#include "device/cuda/pause_mailbox.hpp"
#include "device/pinned_buffer.hpp"
#include "vramp/error.hpp"
#include "vramp/op_error.hpp"

namespace vramp::detail {
namespace {

constexpr unsigned kPauseThreads = 512;

std::uint32_t read_word(std::uint32_t& word) { return std::atomic_ref(word).load(); }

/// One GPU's kernel and mailboxes, for the life of the process. Thread-safe.
class PauseKernel {
 public:
  explicit PauseKernel(Device& gpu)
      : gpu_(gpu),
        module_(context_of(gpu.backend())),
        memory_(gpu, 2 * kMiB),
        unused_(reinterpret_cast<PauseMailbox*>(memory_.bytes().data()),
                2 * kMiB / sizeof(PauseMailbox)) {
    CUdeviceptr seen_at = 0;
    context_of(gpu.backend())
        .call("map host memory", &Driver::cuMemHostGetDevicePointer, &seen_at, unused_.data(), 0U);
    if (seen_at != device_pointer(unused_.data()))
      throw refusal("that GPU sees host memory at other addresses");
  }

  PauseMailbox& mailbox_for(CUstream stream) {
    if (gpu_.backend().borrow_stream(stream)->capture()) throw refusal("it is being captured");
    return *take();
  }

  void launch(CUstream stream, PauseMailbox* mailbox) {
    try {
      context_of(gpu_.backend())
          .call("pause a stream", &Driver::cuLaunchKernel, module_.function("vramp_pause"), 1U, 1U,
                1U, kPauseThreads, 1U, 1U, 0U, stream,
                std::array<void*, 1>{static_cast<void*>(&mailbox)}.data(), nullptr);
    } catch (...) {
      std::atomic_ref(mailbox->left) = 1;
      throw;
    }
  }

  void give_back(PauseMailbox& mailbox) {
    const MutexLock lock(mutex_);
    used_.push_back(&mailbox);
  }

  [[nodiscard]] const Device& gpu() const noexcept { return gpu_; }

 private:
  PauseMailbox* take() {
    const MutexLock lock(mutex_);
    PauseMailbox* mailbox = nullptr;
    if (!used_.empty() && read_word(used_.front()->left) != 0) {
      mailbox = used_.front();
      used_.pop_front();
    } else if (!unused_.empty()) {
      mailbox = unused_.data();
      unused_ = unused_.subspan(1);
    } else {
      throw refusal("too many transfers are waiting for their streams");
    }
    *mailbox = {};
    return mailbox;
  }

  [[nodiscard]] Error refusal(std::string_view reason) const {
    return {OpError::async_not_supported, gpu_.name(),
            text("a stream of {} cannot order file I/O: {}", gpu_.name(), reason)};
  }

  Device& gpu_;
  KernelModule module_;
  PinnedBuffer memory_;
  Mutex mutex_;
  std::span<PauseMailbox> unused_ GUARDED_BY(mutex_);
  std::deque<PauseMailbox*> used_ GUARDED_BY(mutex_);
};

class CudaStreamPause final : public StreamPause {
 public:
  CudaStreamPause(PauseKernel& kernel, PauseMailbox& mailbox)
      : kernel_(kernel), mailbox_(mailbox) {}

  ~CudaStreamPause() override {
    std::atomic_ref(mailbox_.posted) = PauseMailbox::kLeave;
    kernel_.give_back(mailbox_);
  }

  bool reached() override { return read_word(mailbox_.arrived) != 0; }

  void begin_copy(std::byte* target, const std::byte* source, std::size_t bytes) override {
    mailbox_.target = device_pointer(target);
    mailbox_.source = device_pointer(source);
    mailbox_.bytes = static_cast<std::uint32_t>(bytes);
    std::atomic_ref(mailbox_.posted) = ++posted_;
  }

  // Only the driver could tell that the context has died.
  void await_copy() override {
    const auto start = Deadline::Clock::now();
    while (read_word(mailbox_.copied) != posted_) {
      const auto waited = Deadline::Clock::now() - start;
      if (waited > std::chrono::milliseconds(1))
        std::this_thread::sleep_for(std::chrono::microseconds(100));
      if (waited < std::chrono::minutes(1)) continue;
      throw Error(Errc::device_failure, kernel_.gpu().name(),
                  text("{} has stopped copying; a kernel may have failed", kernel_.gpu().name()));
    }
  }

 private:
  PauseKernel& kernel_;
  PauseMailbox& mailbox_;
  std::uint32_t posted_ = 0;
};

}  // namespace

void pause_cuda_stream(Device& gpu, void* stream, const ServePause& serve) {
  auto& kernel =
      gpu.backend().services().get<PauseKernel>([&] { return std::make_shared<PauseKernel>(gpu); });
  PauseMailbox& mailbox = kernel.mailbox_for(static_cast<CUstream>(stream));
  serve(std::make_unique<CudaStreamPause>(kernel, mailbox));
  kernel.launch(static_cast<CUstream>(stream), &mailbox);
}

}  // namespace vramp::detail
