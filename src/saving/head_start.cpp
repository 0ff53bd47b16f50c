#include "saving/head_start.hpp"

#include <fcntl.h>

#include <utility>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/record.hpp"
#include "base/resources.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "base/thread.hpp"
#include "snapshot/worker_link.hpp"

namespace vramp::detail {

HeadStart::HeadStart(const ImageFolder& image, const GpuMoves& moves) : state_(image.state()) {
  if (worker_setting() == WorkerPolicy::off) return;
  for (const CheckedFile& file : image.manifest().contents) {
    if (!file.path.starts_with(kWakePlanPrefix)) continue;
    auto plan = decode_record<WakePlan>(
        read_to_end(Descriptor::open(state_ / file.path, O_RDONLY).get(), file.path));
    if (!plan) continue;
    plan->uuid = after_moves(plan->uuid, moves);
    fillings_.push_back({std::move(*plan)});
  }
  for (Filling& one : fillings_) {
    failure_of([&] {
      one.thread = start_thread("vramp-fill", [this, &one] {
        try {
          fill(one.plan, one.filled);
        } catch (const std::exception& error) {
          log(text("the restore does without the worker: {}", error.what()));
        }
      });
    });
  }
}

void HeadStart::fill(const WakePlan& plan, std::vector<Descriptor>& filled) const {
  constexpr std::chrono::milliseconds kTick(2);
  std::vector<Descriptor> files;
  files.reserve(plan.sources.size());
  for (const std::string& path : plan.sources)
    files.push_back(Descriptor::open(state_ / path, O_RDONLY));
  WorkerLink worker;
  worker.connect(plan.uuid);
  worker.send({WorkerRequest::Verb::read_from, std::vector<OfferedSource>(files.size())}, files);
  files.clear();
  // A disk may be slow, so the worker's time runs only once it holds up the restore.
  auto owed_since = Deadline::Clock::now();
  const auto receive = [&] {
    if (!is_stopping_) owed_since = Deadline::Clock::now();
    return worker.receive(kTick, owed_since);
  };
  while (!receive()) {
    if (is_stopping_ || !worker.is_connected()) return;
  }
  const std::uint64_t most = descriptor_allowance() / fillings_.size();
  for (const WorkerPiece& piece : plan.pieces) {
    if (is_stopping_ || filled.size() == most) return;
    worker.send({WorkerRequest::Verb::fill, {}, piece.bytes, piece.copies});
    std::optional<Packet> reply;
    while (!reply && worker.is_connected()) reply = receive();
    if (!reply || reply->descriptors.empty()) return;
    filled.push_back(std::move(reply->descriptors.front()));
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
    std::uint64_t bytes = 0;
    for (const WorkerPiece& piece : std::span(one.plan.pieces).first(one.filled.size()))
      bytes += piece.bytes;
    log(text("the worker has filled {} for process {}, in {} of {} pieces", human_bytes(bytes),
             one.plan.pid, one.filled.size(), one.plan.pieces.size()));
    if (bytes > 0) transaction.hand_filled(one.plan.pid, one.plan.uuid, one.filled);
  }
}

}  // namespace vramp::detail
