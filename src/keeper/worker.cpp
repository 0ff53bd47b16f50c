#include "keeper/worker.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <deque>

#include "base/kill_timer.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/record.hpp"
#include "base/resources.hpp"
#include "base/socket.hpp"
#include "base/thread.hpp"
#include "device/address_range.hpp"
#include "device/discovery.hpp"
#include "device/gpu_usage.hpp"
#include "keeper/file_reader.hpp"
#include "protocol/room.hpp"
#include "snapshot/pinned_sources.hpp"
#include "suspend/locks.hpp"

namespace vramp::detail {
namespace {

struct Worker {
  Descriptor listener;
  PinnedSources sources;
  std::atomic<Device*> gpu{nullptr};
  std::atomic<int> clients{0};
  std::atomic<bool> has_read_files{false};  // Since the main loop last looked.
};

/// New memory, with its copies queued. The members go in reverse order, and the range waits for the
/// copies as it does.
struct Fill {
  std::vector<std::shared_ptr<const PinnedFile>> sources;
  std::optional<Backing> memory;
  std::optional<AddressRange> range;
  std::unique_ptr<BackendEvent> copied;  // Null if the request is declined.
};

/// One client's connection.
class WorkerSession {
 public:
  explicit WorkerSession(const Descriptor& socket) : socket_(socket) { ++worker_.clients; }
  WorkerSession(const WorkerSession&) = delete;
  WorkerSession& operator=(const WorkerSession&) = delete;
  ~WorkerSession() { --worker_.clients; }

  /// Every fill that has been asked for is queued before one is waited for, so that the link stays
  /// busy.
  void serve() {
    for (;;) {
      Packet packet;
      const SocketStatus status = receive_packet(socket_, packet);
      if (status == SocketStatus::closed) return;
      if (status == SocketStatus::done) {
        obey(packet);
      } else if (!under_way_.empty()) {
        finish_oldest();
      } else {
        finished_.clear();  // Unmapping waits for the GPU, so it is left for a pause.
        wait_for(socket_.get(), POLLIN, {}, "a client");
      }
    }
  }

 private:
  void obey(Packet& packet) {
    const auto request = decode_record<WorkerRequest>(packet.bytes);
    if (!request || request->sources.size() != packet.descriptors.size())
      throw Error(Errc::invalid_argument, "worker", "the worker cannot read that request");
    if (request->verb == WorkerRequest::Verb::offer) {
      std::vector<std::shared_ptr<PinnedSources::Source>> offered(request->sources.size());
      for (std::size_t i = 0; i < offered.size(); ++i)
        offered[i] = worker_.sources.add(request->sources[i], std::move(packet.descriptors[i]));
      sources_ = std::move(offered);
    } else if (request->verb == WorkerRequest::Verb::fill) {
      under_way_.push_back(start(*request));
    } else if (request->verb == WorkerRequest::Verb::read_from) {
      if (!await_context()) return;
      reader_.emplace(*worker_.gpu, std::move(packet.descriptors));
      send_packet(socket_, encode_record(WorkerReply()), {});
    } else {
      WorkerReply reply;
      for (std::uint32_t i = 0; i < sources_.size(); ++i) {
        if (worker_.sources.pinned(*sources_[i])) reply.pinned.push_back(i);
      }
      send_packet(socket_, encode_record(reply), {});
    }
  }

  /// False if the client leaves first. A worker that gets no context ends.
  [[nodiscard]] bool await_context() const {
    while (worker_.gpu == nullptr) {
      if (pollfd gone{socket_.get(), POLLRDHUP, 0}; poll(&gone, 1, 2) > 0) return false;
    }
    return true;
  }

  std::unique_ptr<Fill> start(const WorkerRequest& request) {
    try {
      auto fill = std::make_unique<Fill>();
      for (const WorkerCopy& copy : request.copies) {
        if (copy.target > request.bytes || copy.bytes > request.bytes - copy.target) return fill;
        if (!reader_ &&
            !fill->sources.emplace_back(worker_.sources.pinned(*sources_.at(copy.source))))
          return fill;
      }
      Device* const gpu = worker_.gpu;
      if (gpu == nullptr ||
          (request.leave_free > 0 && gpu->memory().free < request.bytes + request.leave_free))
        return fill;
      if (!stream_) stream_ = gpu->backend().create_stream();
      fill->memory = Backing::create(*gpu, request.bytes, Sharing::shareable);
      AddressRange& range = fill->range.emplace(*gpu, request.bytes);
      range.map(0, *fill->memory);
      range.set_access(Access::read_write);
      if (reader_) {
        reader_->fill(range.addresses(), request.copies);
        worker_.has_read_files = true;
      } else {
        queue_copies(*fill, range.addresses(), request.copies);
      }
      fill->copied = gpu->backend().create_event();
      stream_->record(*fill->copied);
      return fill;
    } catch (const Error& error) {
      log(text("the worker declines a fill: {}", error.what()));
      return std::make_unique<Fill>();
    }
  }

  void queue_copies(const Fill& fill, std::span<std::byte> memory,
                    std::span<const WorkerCopy> wanted) {
    std::vector<OneCopy> copies;
    for (std::size_t i = 0; const WorkerCopy& copy : wanted) {
      std::ranges::copy(
          fill.sources[i++]->copies_to(memory.subspan(copy.target, copy.bytes), copy.offset),
          std::back_inserter(copies));
    }
    stream_->copy_all(CopyKind::upload, copies);
  }

  void finish_oldest() {
    const Fill& fill = *finished_.emplace_back(std::move(under_way_.front()));
    under_way_.pop_front();
    std::vector<Descriptor> memory;
    if (fill.copied && fill.memory) {
      fill.copied->synchronize();
      memory.push_back(fill.memory->export_descriptor());
    }
    send_packet(socket_, encode_record(WorkerReply()), memory);
  }

  const Descriptor& socket_;
  Worker& worker_ = process_local<Worker>();
  std::vector<std::shared_ptr<PinnedSources::Source>> sources_;
  std::optional<FileReader> reader_;
  std::unique_ptr<BackendStream> stream_;
  std::deque<std::unique_ptr<Fill>> under_way_;
  std::vector<std::unique_ptr<Fill>> finished_;
};

/// Starts the context under the GPU's lock, so that it takes no room that a restore counts on.
/// Every resume waits for that lock, so a worker that stalls with it has to die.
Device& start_gpu(const std::string& uuid, const Deadline& deadline) {
  const auto gpus = survey_gpus().gpus;
  const auto gpu = std::ranges::find(gpus, uuid, &Device::uuid);
  if (gpu == gpus.end()) throw Error(Errc::no_device, uuid, text("{} is not visible", uuid));
  const auto lock = lock_gpus({uuid}, deadline);
  deadline.check("the GPU's lock");
  const ScopedKillTimer limit(std::chrono::seconds(10));
  std::ignore = (*gpu)->memory();
  return **gpu;
}

std::int64_t own_context_bytes(const std::string& uuid, std::int64_t if_unlisted) {
  for (const GpuUsage& gpu : read_gpu_usage()) {
    if (gpu.uuid == uuid && gpu.bytes_by_process.contains(getpid()))
      return static_cast<std::int64_t>(gpu.bytes_by_process.at(getpid()));
  }
  return if_unlisted;
}

}  // namespace

void run_worker(const std::filesystem::path& name, const std::function<void()>& ready) {
  using namespace std::chrono_literals;
  auto& worker = process_local<Worker>();
  try {
    worker.listener = listen_at(worker_address(name));
  } catch (const Error& error) {
    if (error.code() == std::errc::address_in_use) return;
    throw;
  }
  serve_own_user(worker.listener, "vramp-worker",
                 [](const Descriptor& socket) { WorkerSession(socket).serve(); });
  ready();

  // Its first client connects just after ready().
  const auto is_deserted = [&, grace_end = Deadline::Clock::now() + 500ms] {
    return worker.clients == 0 && Deadline::Clock::now() > grace_end;
  };
  const Deadline start_up = Deadline::after(10s).or_when(is_deserted);
  const std::string uuid = name.filename();
  constexpr std::int64_t kContext = std::int64_t{512} << 20U;
  RoomClaim room({.tree = unpredictable_number(),
                  .name = "worker",
                  .role = Role::worker,
                  .want = {.bytes = {{uuid, kContext}}, .margin = {{uuid, 3 * kContext / 2}}}},
                 StartKeeper::always, start_up);
  if (!room.is_granted()) return;
  Device& gpu = start_gpu(uuid, start_up.or_when([&] { return room.await_end(0ms); }));
  const GpuBytes context{{uuid, own_context_bytes(uuid, kContext)}};
  room.note_taken(context, 0);
  worker.gpu = &gpu;

  start_thread("vramp-pin", [&] {
    for (;;) {
      worker.sources.await_offer();
      while (worker.sources.pin_next(gpu, host_memory().available)) {
      }
    }
  }).detach();
  auto useful_at = Deadline::Clock::now();
  for (std::uint64_t reported = 0; !is_deserted() && !room.await_end(50ms);) {
    const std::uint64_t pinned = worker.sources.keep_to_the_limit(host_memory().available);
    if (std::exchange(reported, pinned) != pinned) room.note_taken(context, pinned);
    if (pinned > 0 || worker.has_read_files.exchange(false)) useful_at = Deadline::Clock::now();
    if (Deadline::Clock::now() > useful_at + 15s) return;
  }
}

}  // namespace vramp::detail
