#include "device/host/host_stream.hpp"

#include <condition_variable>
#include <cstring>
#include <deque>
#include <functional>
#include <future>

#include "base/mutex.hpp"
#include "base/thread.hpp"
#include "device/host/host_backend.hpp"
#include "device/waiting.hpp"

namespace vramp::detail {

/// Steps that one thread runs in order. A position is a count of steps from the first.
class WorkQueue {
 public:
  void push(std::function<void()> step) {
    const MutexLock lock(mutex_);
    steps_.push_back(std::move(step));
    ++queued_;
    changed_.notify_all();
  }

  std::uint64_t end() {
    const MutexLock lock(mutex_);
    return queued_;
  }

  bool reached(std::uint64_t position) {
    const MutexLock lock(mutex_);
    return finished_ >= position;
  }

  void wait_until(std::uint64_t position) {
    MutexLock lock(mutex_);
    changed_.wait(lock, [&]() REQUIRES(mutex_) { return finished_ >= position; });
  }

  /// Lets run() return once nothing is left.
  void close() {
    const MutexLock lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  void run() {
    MutexLock lock(mutex_);
    for (;;) {
      changed_.wait(lock, [&]() REQUIRES(mutex_) { return closed_ || !steps_.empty(); });
      if (steps_.empty()) return;
      const auto step = std::move(steps_.front());
      steps_.pop_front();
      lock.unlock();
      step();
      lock.lock();
      ++finished_;
      changed_.notify_all();
    }
  }

 private:
  Mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::function<void()>> steps_ GUARDED_BY(mutex_);
  std::uint64_t queued_ GUARDED_BY(mutex_) = 0;
  std::uint64_t finished_ GUARDED_BY(mutex_) = 0;
  bool closed_ GUARDED_BY(mutex_) = false;
};

namespace {

struct QueuePoint {
  std::shared_ptr<WorkQueue> queue;
  std::uint64_t position = 0;

  [[nodiscard]] bool reached() const { return !queue || queue->reached(position); }
  void wait() const {
    if (queue) queue->wait_until(position);
  }
};

class HostEvent final : public BackendEvent {
 public:
  bool done() override { return point().reached(); }
  void synchronize() override { point().wait(); }
  void* native_handle() noexcept override { return nullptr; }

  QueuePoint point() {
    const MutexLock lock(mutex_);
    return point_;
  }

  void move_to(QueuePoint point) {
    const MutexLock lock(mutex_);
    point_ = std::move(point);
  }

 private:
  Mutex mutex_;
  QueuePoint point_ GUARDED_BY(mutex_);
};

class HostStreamPause final : public StreamPause {
 public:
  explicit HostStreamPause(WorkQueue& queue) {
    queue.push([arrived = arrived_, leave = leave_.get_future().share()] {
      *arrived = true;
      leave.wait();
    });
  }

  bool reached() override { return *arrived_; }
  void begin_copy(std::byte* target, const std::byte* source, std::size_t bytes) override {
    std::memcpy(target, source, bytes);
  }
  void await_copy() override {}

 private:
  std::shared_ptr<std::atomic<bool>> arrived_ = std::make_shared<std::atomic<bool>>(false);
  std::promise<void> leave_;  // Its destruction ends the wait.
};

class HostStream final : public BackendStream {
 public:
  explicit HostStream(std::shared_ptr<WorkQueue> queue) : queue_(std::move(queue)) {
    start_thread("vramp-stream", [queue = queue_] { queue->run(); }).detach();
  }

  ~HostStream() override {
    if (!guard_.inherited()) queue_->close();
  }

  void copy(CopyKind /*kind*/, void* target, const void* source, std::size_t bytes) override {
    queue_->push([=] {
      prepare_for_writing({static_cast<std::byte*>(target), bytes});
      std::memcpy(target, source, bytes);
    });
  }

  void fill(void* target, std::byte value, std::size_t bytes) override {
    queue_->push([=] { std::memset(target, std::to_integer<int>(value), bytes); });
  }

  void store_word(std::atomic<std::uint64_t>& word, std::uint64_t value) override {
    queue_->push([&word, value] { word = value; });
  }

  void await_word(std::atomic<std::uint64_t>& word, std::uint64_t least) override {
    queue_->push([&word, least] { poll_until([&] { return word >= least; }, "a signal", {}); });
  }

  void record(BackendEvent& event) override { static_cast<HostEvent&>(event).move_to(end()); }

  void wait(BackendEvent& event) override {
    queue_->push([point = static_cast<HostEvent&>(event).point()] { point.wait(); });
  }

  bool done() override { return end().reached(); }
  void synchronize() override { end().wait(); }
  void* native_handle() noexcept override { return nullptr; }

  [[nodiscard]] WorkQueue& queue() const noexcept { return *queue_; }

 private:
  [[nodiscard]] QueuePoint end() const { return {queue_, queue_->end()}; }

  std::shared_ptr<WorkQueue> queue_;
  ForkGuard guard_;
};

}  // namespace

std::unique_ptr<BackendStream> HostStreams::create() {
  const auto queue = std::make_shared<WorkQueue>();
  const MutexLock lock(mutex_);
  std::erase_if(queues_, [](const auto& known) { return known.expired(); });
  queues_.push_back(queue);
  return std::make_unique<HostStream>(queue);
}

void HostStreams::drain() {
  std::vector<QueuePoint> ends;
  {
    const MutexLock lock(mutex_);
    for (const auto& known : queues_) {
      if (const auto queue = known.lock()) ends.push_back({queue, queue->end()});
    }
  }
  for (const QueuePoint& end : ends) end.wait();
}

std::unique_ptr<StreamPause> pause_host_stream(BackendStream& stream) {
  return std::make_unique<HostStreamPause>(static_cast<HostStream&>(stream).queue());
}

std::unique_ptr<BackendEvent> make_host_event() { return std::make_unique<HostEvent>(); }

}  // namespace vramp::detail
