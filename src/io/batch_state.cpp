#include "io/batch_state.hpp"

#include <algorithm>

#include "base/resources.hpp"
#include "base/spin.hpp"
#include "base/text.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

/// Small entries go in groups, which share a wait for the GPU. A group is worth a thread of its
/// own.
constexpr std::size_t kGroupEntries = 16;
constexpr std::size_t kGroupBytes = 256 * kKiB;
static_assert(kGroupBytes + kPartBytes <= kBounceBytes);

/// About what a batch from the page cache takes.
constexpr std::chrono::nanoseconds kStatusSpin = std::chrono::microseconds(500);

bool go_together(const IoRequest& first, const IoRequest& next) {
  return first.is_small() && next.is_small() && first.opcode == next.opcode &&
         first.buffer.gpu == next.buffer.gpu;
}

/// One CPU is left to the caller.
std::size_t most_helpers() {
  static const std::size_t most =
      std::clamp<std::size_t>(usable_cpus() - 1, 4, ThreadPool::kMostThreads);
  return most;
}

BatchEvent event_for(std::uint64_t cookie, const IoResult& result) {
  if (!result.failure) return {cookie, Status::complete, result.bytes};
  try {
    std::rethrow_exception(result.failure);
  } catch (const Error& error) {
    if (error.code() == Errc::interrupted) return {cookie, Status::canceled};
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has failed, as below.
  }
  return {cookie, Status::failed, 0, io_code_of(result.failure)};
}

}  // namespace

void BatchState::submit(std::vector<Submission> entries) {
  guard_.check("a batch");
  std::size_t bytes = 0;
  bool uses_gpu = false;
  for (const Submission& entry : entries) {
    bytes += entry.refusal || entry.request.is_small() ? entry.request.memory.size() : kGroupBytes;
    uses_gpu = uses_gpu || entry.request.buffer.gpu != nullptr;
  }
  const std::size_t groups = std::max(entries.size() / kGroupEntries, bytes / kGroupBytes);

  MutexLock lock(mutex_);
  if (closed_) throw Error(OpError::invalid_value, "batch", "the batch is closed");
  const std::size_t taken = waiting_.size() + running_ + events_.size();
  if (entries.size() > capacity_ - taken) {
    throw Error(OpError::batch_full, "batch",
                text("the batch holds {} and has {}, so {} more do not fit", capacity_, taken,
                     entries.size()),
                "Take some events first.");
  }
  call_for_help(1, uses_gpu);
  for (Submission& entry : entries) {
    if (entry.refusal) {
      events_.push_back({entry.cookie, Status::invalid, 0, io_code_of(entry.refusal)});
    } else {
      waiting_.push_back(std::move(entry));
    }
  }
  if (pool_.exiting()) cancel_locked();
  announce();
  lock.unlock();
  // The first can do it alone, and has begun meanwhile.
  failure_of(
      [&] { call_for_help(std::clamp<std::size_t>(groups, 1, most_helpers()) - 1, uses_gpu); });
}

void BatchState::call_for_help(std::size_t helpers, bool uses_gpu) {
  ThreadPool& pool = ThreadPool::general(uses_gpu);
  while (helpers-- > 0)
    pool.add([&pool, self = shared_from_this()] { self->work(pool.until_exit()); });
}

std::vector<BatchState::Submission> BatchState::take_group() {
  std::vector<Submission> group;
  for (std::size_t bytes = 0;
       !waiting_.empty() && group.size() < kGroupEntries && bytes < kGroupBytes;
       waiting_.pop_front()) {
    if (!group.empty() && !go_together(group.front().request, waiting_.front().request)) break;
    bytes += waiting_.front().request.memory.size();
    group.push_back(std::move(waiting_.front()));
  }
  return group;
}

// NOLINTNEXTLINE(bugprone-exception-escape): an entry without an event would be worse than the end.
void BatchState::work(const Deadline& exit) noexcept {
  MutexLock lock(mutex_, Eagerly());
  while (!waiting_.empty()) {
    if (pool_.exiting()) {
      cancel_locked();
      return;
    }
    std::vector<Submission> group = take_group();
    const Flag canceled = canceled_;
    running_ += group.size();
    lock.unlock();

    std::vector<IoRequest> requests;
    requests.reserve(group.size());
    for (Submission& entry : group) requests.push_back(std::move(entry.request));
    std::vector<IoResult> results(group.size());
    if (requests[0].is_small()) {
      perform_small(requests, results, {.stop = canceled.get()});
    } else {
      results[0].failure = failure_of([&] {
        results[0].bytes = perform(requests[0], {.deadline = exit, .stop = canceled.get()});
      });
    }
    requests.clear();

    lock.lock_eagerly();
    running_ -= group.size();
    for (std::size_t i = 0; i < group.size(); ++i)
      events_.push_back(event_for(group[i].cookie, results[i]));
    announce();
  }
}

std::vector<BatchEvent> BatchState::status(std::size_t least, std::size_t most,
                                           std::optional<std::chrono::nanoseconds> timeout,
                                           const Deadline& deadline) {
  guard_.check("a batch");
  const auto start = Deadline::Clock::now();
  spin_for(std::min(kStatusSpin, timeout.value_or(kStatusSpin)),
           [&] { return satisfies_ >= std::min(least, most); });
  MutexLock lock(mutex_, Eagerly());
  const auto is_enough = [&]() REQUIRES(mutex_) {
    return events_.size() >= std::min(least, most) || (waiting_.empty() && running_ == 0);
  };
  while (!is_enough()) {
    std::chrono::nanoseconds pause = deadline.next_check().value_or(std::chrono::seconds(1));
    if (timeout) {
      const auto waited = Deadline::Clock::now() - start;
      if (waited >= *timeout) break;
      pause = std::min(pause, *timeout - waited);
    }
    if (changed_.wait_for(lock, pause, is_enough)) break;
    if (pool_.exiting()) cancel_locked();
    lock.unlock();
    deadline.check("the batch");
    lock.lock();
  }
  const auto end = events_.begin() + static_cast<std::ptrdiff_t>(std::min(most, events_.size()));
  std::vector<BatchEvent> taken(events_.begin(), end);
  events_.erase(events_.begin(), end);
  announce();
  return taken;
}

void BatchState::cancel() {
  guard_.check("a batch");
  const MutexLock lock(mutex_);
  cancel_locked();
}

void BatchState::cancel_locked() {
  *canceled_ = true;
  for (; !waiting_.empty(); waiting_.pop_front())
    events_.push_back({waiting_.front().cookie, Status::canceled});
  canceled_ = std::make_shared<std::atomic<bool>>(false);
  announce();
}

void BatchState::announce() {
  satisfies_ = waiting_.empty() && running_ == 0 ? SIZE_MAX : events_.size();
  changed_.notify_all();
}

void BatchState::close() noexcept {
  if (guard_.inherited()) return;
  MutexLock lock(mutex_);
  closed_ = true;
  if (failure_of([&] {
        mutex_.assume_held();
        cancel_locked();
      }))
    waiting_.clear();
  if (!pool_.exiting()) changed_.wait(lock, [&]() REQUIRES(mutex_) { return running_ == 0; });
}

}  // namespace vramp::detail
