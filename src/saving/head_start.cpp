#include "saving/head_start.hpp"

#include <fcntl.h>

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "base/record.hpp"
#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/thread.hpp"

namespace vramp::detail {
namespace {

/// The worker needs most of a second for its context, and holds up a resume meanwhile. CRIU
/// restores processes side by side, each at about 1.5 GiB a second.
bool criu_outlasts_workers_start(const ImageManifest& manifest) {
  return std::ranges::any_of(manifest.contents, [](const CheckedFile& file) {
    return file.path.starts_with("pages-") && file.stamp.bytes >= 3 * kGiB / 2;
  });
}

void log_any_failure(const std::function<void()>& work) noexcept {
  try {
    work();
  } catch (const std::exception& error) {
    log(text("the restore does without the worker: {}", error.what()));
  }
}

}  // namespace

HeadStart::HeadStart(const ImageFolder& image, const GpuMoves& moves, RoomClaim& room,
                     WorkerPolicy policy)
    : state_(image.state()), room_(room) {
  if (policy == WorkerPolicy::off ||
      (policy == WorkerPolicy::automatic && !criu_outlasts_workers_start(image.manifest())))
    return;
  log_any_failure([&] {
    for (const CheckedFile& file : image.manifest().contents) {
      if (!file.path.starts_with(kWakePlanPrefix)) continue;
      auto plan = decode_record<WakePlan>(
          read_to_end(Descriptor::open(state_ / file.path, O_RDONLY).get(), file.path));
      if (!plan) continue;
      plan->uuid = after_moves(plan->uuid, moves);
      fillings_.push_back({std::move(*plan)});
    }
    for (const std::size_t allowance = descriptor_allowance(); Filling& one : fillings_) {
      one.thread = start_thread("vramp-fill", [this, &one, most = allowance / fillings_.size()] {
        log_any_failure([&] { fill(one, most); });
      });
    }
  });
}

// A disk may be slow, so silence is no reason to kill the worker, which others may be using.
std::optional<Packet> HeadStart::await_reply(WorkerLink& worker,
                                             std::chrono::milliseconds grace) const {
  for (auto end = Deadline::Clock::time_point::max(); worker.is_connected();) {
    const auto now = Deadline::Clock::now();
    if (is_stopping_) end = std::min(end, now + grace);
    if (now >= end) break;
    if (auto reply = worker.receive(std::chrono::milliseconds(2), now)) return reply;
  }
  return std::nullopt;
}

void HeadStart::tell_keeper(const std::string& uuid, std::uint64_t more_bytes) {
  const MutexLock lock(mutex_);
  filled_[uuid] += static_cast<std::int64_t>(more_bytes);
  room_.note_prefilled(filled_, Deadline::after(std::chrono::seconds(1)));
}

void HeadStart::fill(Filling& filling, std::size_t most_pieces) {
  using namespace std::chrono_literals;
  const WakePlan& plan = filling.plan;
  std::vector<Descriptor> files;
  files.reserve(plan.sources.size());
  for (const std::string& path : plan.sources)
    files.push_back(Descriptor::open(state_ / path, O_RDONLY));
  WorkerLink worker;
  worker.connect(plan.uuid);
  worker.send({WorkerRequest::Verb::read_from, std::vector<OfferedSource>(files.size())}, files);
  files.clear();
  if (!await_reply(worker, 0ms)) return;
  for (const WorkerPiece& piece : plan.pieces) {
    if (is_stopping_ || filling.filled.size() == most_pieces) return;
    worker.send({WorkerRequest::Verb::fill, {}, piece.bytes, piece.copies});
    std::optional<Packet> reply = await_reply(worker, 50ms);
    if (!reply || reply->descriptors.empty()) return;
    filling.filled.push_back(std::move(reply->descriptors.front()));
    filling.filled_bytes += piece.bytes;
    tell_keeper(plan.uuid, piece.bytes);
  }
}

void HeadStart::stop() noexcept {
  is_stopping_ = true;
  for (Filling& one : fillings_) {
    if (one.thread.joinable()) one.thread.join();
  }
}

void HeadStart::hand_over(Transaction& transaction) {
  stop();
  for (const Filling& one : std::exchange(fillings_, {})) {
    log(text("the worker has filled {} for process {}, in {} of {} pieces",
             human_bytes(one.filled_bytes), one.plan.pid, one.filled.size(),
             one.plan.pieces.size()));
    if (one.filled.empty()) continue;
    log_any_failure([&] { transaction.hand_filled(one.plan.pid, one.plan.uuid, one.filled); });
  }
}

}  // namespace vramp::detail
