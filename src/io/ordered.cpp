#include "io/ordered.hpp"

#include <list>
#include <set>
#include <thread>

#include "base/mutex.hpp"
#include "base/text.hpp"
#include "base/thread.hpp"
#include "device/pinned_buffer.hpp"
#include "device/stream_pause.hpp"
#include "device/viewed_stream.hpp"
#include "io/thread_pool.hpp"
#include "vramp/error.hpp"

// Nothing that a paused stream waits for may call the driver (see StreamPause), nor wait for a
// thread that does. So this has threads of its own, and pins its memory beforehand.

namespace vramp::detail {
namespace {

constexpr std::size_t kStepBytes = kMiB;
constexpr std::size_t kHalfBytes = kStepBytes + kDiskBlock;

/// Two halves for each thread of the thread pool, so that one is copied while the file has the
/// other.
class OrderedStaging {
 public:
  explicit OrderedStaging(Device& gpu) : memory_(gpu, ThreadPool::kMostThreads * 2 * kHalfBytes) {}

  [[nodiscard]] std::span<std::byte> of_this_thread() const {
    static std::atomic<std::size_t> threads{0};
    static thread_local const std::size_t index = threads++;
    return memory_.bytes().subspan(index % ThreadPool::kMostThreads * 2 * kHalfBytes,
                                   2 * kHalfBytes);
  }

 private:
  PinnedBuffer memory_;
};

struct Ordered {
  Device* device;
  std::function<IoRequest()> describe;
  std::function<void(const IoResult&)> finished;
  const OrderedStaging* staging = nullptr;  // Null for host memory.
  std::unique_ptr<StreamPause> pause{};
};

/// A request in steps, each with its place in the staging memory.
class Steps {
 public:
  Steps(const IoRequest& request, std::span<std::byte> staging)
      : memory_(request.memory), staging_(staging) {}

  [[nodiscard]] std::span<std::byte> on_device(std::size_t at) const {
    return memory_.subspan(at, std::min(kStepBytes, memory_.size() - at));
  }

  [[nodiscard]] std::span<std::byte> staged(std::size_t at) const {
    const std::size_t skew =
        reinterpret_cast<std::uintptr_t>(memory_.data()) % StreamPause::kAlignment;
    return staging_.subspan((at / kStepBytes % 2 * kHalfBytes) + skew, on_device(at).size());
  }

 private:
  std::span<std::byte> memory_;
  std::span<std::byte> staging_;
};

std::size_t read_in_steps(const IoRequest& request, const Steps& steps, StreamPause& pause,
                          const Deadline& exit) {
  for (std::size_t at = 0; at < request.memory.size(); at += kStepBytes) {
    exit.check(request.file->name());
    const std::size_t count = request.file->read_some(steps.staged(at), request.offset + at);
    pause.await_copy();
    pause.begin_copy(steps.on_device(at).data(), steps.staged(at).data(), count);
    if (count < kStepBytes) return at + count;
  }
  return request.memory.size();
}

std::size_t write_in_steps(const IoRequest& request, const Steps& steps, StreamPause& pause,
                           const Deadline& exit) {
  const auto fetch = [&](std::size_t at) {
    if (at >= request.memory.size()) return;
    pause.begin_copy(steps.staged(at).data(), steps.on_device(at).data(), steps.staged(at).size());
  };
  fetch(0);
  for (std::size_t at = 0; at < request.memory.size(); at += kStepBytes) {
    exit.check(request.file->name());
    pause.await_copy();
    fetch(at + kStepBytes);
    request.file->put(request.offset + at, steps.staged(at));
  }
  return request.memory.size();
}

std::size_t carry_out(const Ordered& ordered, const Deadline& exit) {
  const IoRequest request = ordered.describe();
  if (ordered.staging != nullptr) {
    const Steps steps(request, ordered.staging->of_this_thread());
    return (request.opcode == Opcode::read ? read_in_steps : write_in_steps)(request, steps,
                                                                             *ordered.pause, exit);
  }
  if (request.opcode == Opcode::read)
    return request.file->read_some(request.memory, request.offset);
  for (std::size_t at = 0; at < request.memory.size(); at += kStepBytes)
    request.file->put(request.offset + at, Steps(request, {}).on_device(at));
  return request.memory.size();
}

/// Watches for the streams to arrive.
class StreamWatcher {
 public:
  void add(std::shared_ptr<Ordered> ordered) {
    const MutexLock lock(mutex_);
    if (pool_.exiting()) return;
    if (!watching_) {
      start_thread("vramp-watchdog", [this] { watch_devices(); }).detach();
      start_thread("vramp-pauses", [this] { watch(); }).detach();
    }
    watching_ = true;
    waiting_.push_back(std::move(ordered));
    stir();
  }

  template <class Chosen>
  std::vector<std::shared_ptr<Ordered>> withdraw(Chosen chosen) {
    std::vector<std::shared_ptr<Ordered>> taken;
    const MutexLock lock(mutex_);
    std::erase_if(waiting_, [&](const std::shared_ptr<Ordered>& one) {
      return chosen(*one) && taken.emplace_back(one) != nullptr;
    });
    return taken;
  }

  /// The streams go on without their transfers, or the driver could wait for them for ever.
  void on_process_exit() {
    pool_.on_process_exit();
    const MutexLock lock(mutex_);
    waiting_.clear();
  }

 private:
  using Pause = std::chrono::microseconds;

  void stir() REQUIRES(mutex_) {
    pause_ = Pause(5);
    changed_.notify_one();
  }

  [[noreturn]] void watch() {
    for (MutexLock lock(mutex_);; pause_ = std::min(pause_ + (pause_ / 4), Pause(500))) {
      changed_.wait(lock, [&]() REQUIRES(mutex_) { return !waiting_.empty(); });
      std::erase_if(waiting_, [&](const std::shared_ptr<Ordered>& ordered) {
        return ordered->pause->reached() &&
               !failure_of([&] { pool_.add([this, ordered] { serve(*ordered); }); });
      });
      changed_.wait_for(lock, pause_);
    }
  }

  std::set<Device*> awaited_gpus() {
    std::set<Device*> gpus;
    const MutexLock lock(mutex_);
    for (const auto& one : waiting_) {
      if (one->device->kind() == DeviceKind::cuda) gpus.insert(one->device);
    }
    return gpus;
  }

  /// A stream whose context has died never arrives. No stream waits for this thread.
  [[noreturn]] void watch_devices() {
    for (;; std::this_thread::sleep_for(std::chrono::seconds(1))) {
      for (Device* device : awaited_gpus()) {
        const auto failure = failure_of([&] { std::ignore = device->memory(); });
        if (!failure) continue;
        for (const auto& lost : withdraw([&](const Ordered& one) { return one.device == device; }))
          lost->finished({0, failure});
      }
    }
  }

  void serve(Ordered& ordered) {
    IoResult result;
    result.failure = failure_of([&] { result.bytes = carry_out(ordered, pool_.until_exit()); });
    if (auto failure = failure_of([&] { ordered.pause->await_copy(); }))
      result.failure = std::move(failure);
    ordered.finished(result);
    ordered.pause = nullptr;
    const MutexLock lock(mutex_);
    stir();  // Its stream may have another right behind.
  }

  ThreadPool pool_;
  Mutex mutex_;
  std::condition_variable changed_;
  std::list<std::shared_ptr<Ordered>> waiting_ GUARDED_BY(mutex_);
  Pause pause_ GUARDED_BY(mutex_){};
  bool watching_ GUARDED_BY(mutex_) = false;
};

Device& device_of_stream(StreamView stream, const BufferExtent& buffer) {
  if (stream.empty()) throw Error(OpError::invalid_value, "stream", "no stream was given");
  Device& device = device_of(stream, buffer.gpu);
  if (buffer.gpu == nullptr || buffer.gpu == &device) return device;
  throw Error(OpError::cuda_context_mismatch, device.name(),
              text("the stream is on {} and the buffer on {}", device.name(), buffer.gpu->name()));
}

}  // namespace

void perform_in_order(StreamView stream, const BufferExtent& buffer,
                      std::function<IoRequest()> describe,
                      std::function<void(const IoResult&)> finished) {
  Device& device = device_of_stream(stream, buffer);
  auto ordered =
      std::make_shared<Ordered>(Ordered{&device, std::move(describe), std::move(finished)});
  if (buffer.gpu != nullptr) {
    ordered->staging = &device.backend().services().get<OrderedStaging>(
        [&] { return std::make_shared<OrderedStaging>(device); });
  }
  auto& watcher = process_local<StreamWatcher>();
  try {
    pause_stream(device, stream, [&](std::unique_ptr<StreamPause> pause) {
      static std::atomic<int> handled{0};
      run_at_exit([] { process_local<StreamWatcher>().on_process_exit(); },
                  device.kind() == DeviceKind::cuda, handled);
      ordered->pause = std::move(pause);
      watcher.add(ordered);
    });
  } catch (...) {
    watcher.withdraw([&](const Ordered& one) { return &one == ordered.get(); });
    throw;
  }
}

}  // namespace vramp::detail
