// The limits, and finding room under them.

#include <algorithm>
#include <bit>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/resources.hpp"
#include "base/sizes.hpp"
#include "base/text.hpp"
#include "device/memory_cap.hpp"
#include "device/trace_range.hpp"
#include "device/waiting.hpp"
#include "memory/allocator.hpp"

namespace vramp::detail {
namespace {

// Mapping costs about 55 us a piece, and only a piece that is wholly free can move or go back.
constexpr std::size_t kPoolPiece = 64 * kMiB;
constexpr std::size_t kModelPiece = 256 * kMiB;
constexpr std::size_t kFewestPieces = 64;

/// Other threads can free more while one waits.
constexpr int kMostWaits = 8;

/// How long others leave freed memory to a request that is waiting for it. They may hold something
/// that it needs, such as Python's GIL, so not for ever.
constexpr std::chrono::milliseconds kPrecedence(250);

std::size_t maximum_of(const ManagerOptions& options) {
  const auto* base = std::get_if<OwnPool>(&options.base);
  return std::min(base != nullptr ? base->maximum.value_or(SIZE_MAX) : SIZE_MAX, kLargestBlock);
}

std::size_t hard_limit_of(const ManagerOptions& options) {
  return std::min(options.hard_limit.value_or(SIZE_MAX), kLargestBlock);
}

bool is_interruption(const std::exception_ptr& thrown) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    return error.code() == Errc::interrupted;
  } catch (...) {
    return false;
  }
}

}  // namespace

void Allocator::configure(const ManagerOptions& options,
                          std::shared_ptr<const FailureCallback> on_failure) {
  MutexLock lock = enter();
  if (reserved_in_regions() > std::min(hard_limit_of(options), maximum_of(options))) {
    settle({}, true);
    trim_all_but(nullptr);
  }
  const ManagerOptions before = std::exchange(options_, options);
  try {
    if (const auto* base = std::get_if<DriverPool>(&options.base)) {
      fill_driver_pool(*base);
    } else {
      fill_own_pool(std::get<OwnPool>(options.base));
    }
  } catch (...) {
    options_ = before;
    throw;
  }
  // Freeing these would give their streams credit, and that might be over the limit.
  for (StreamHeap* heap : accounts_.heaps()) {
    const std::scoped_lock heaps_lock(heap->lock);
    adopt_live_blocks(*heap);
  }
  const std::size_t limit = std::min(hard_limit_of(options), maximum_of(options));
  accounts_.set_limit(limit < kLargestBlock ? limit : SIZE_MAX);
  on_failure_ = std::move(on_failure);
}

void Allocator::fill_own_pool(const OwnPool& base) {
  const std::size_t held = reserved_in_regions();
  if (base.initial <= held) return;
  const std::size_t granularity = device_.backend().granularity();
  std::size_t bytes = round_up(std::min(base.initial, kLargestBlock) - held, granularity);
  const Room free = room();
  if (free.limit != Limit::device) bytes = std::min(bytes, free.bytes);
  if (bytes > free.bytes) throw OutOfMemory(device_.name(), base.initial - held, free.bytes);
  if (bytes > 0) untagged_.pool.add_clean(bytes, growth(untagged_, bytes, Purpose::block));
}

void Allocator::fill_driver_pool(const DriverPool& base) {
  auto pool = device_.backend().create_pool(base.release_threshold.value_or(SIZE_MAX));
  if (base.initial > 0) {
    const auto stream = device_.backend().create_stream();
    void* block =
        base.initial <= free_within_cap(device_) ? pool->allocate(base.initial, *stream) : nullptr;
    if (block == nullptr) throw OutOfMemory(device_.name(), base.initial, free_within_cap(device_));
    pool->free(block, *stream);
    stream->synchronize();
  }
  driver_pool_ = std::move(pool);
}

std::size_t Allocator::reserved_in_regions() const noexcept {
  std::size_t bytes = 0;
  for (const auto& [name, tag] : tags_) bytes += tag.pool.arena().reserved();
  return bytes;
}

std::size_t Allocator::reserved() const {
  return reserved_in_regions() + (driver_pool_ ? driver_pool_->reserved() : 0);
}

Allocator::Room Allocator::room() const {
  const std::size_t granularity = device_.backend().granularity();
  const std::size_t held = reserved_in_regions();
  const auto above = [](std::size_t cap, std::size_t used) { return cap - std::min(cap, used); };
  const std::size_t under_limit = round_up(hard_limit_of(options_), granularity);
  // Asking the device first keeps a hopeless request from taking, for a moment, all that is left.
  return std::min(
      {Room{above(under_limit, held), Limit::hard_limit},
       Room{above(round_down(maximum_of(options_), granularity), held), Limit::pool_maximum},
       Room{round_down(free_within_cap(device_), granularity), Limit::device}},
      [](const Room& left, const Room& right) { return left.bytes < right.bytes; });
}

Limit Allocator::limit_on_live_bytes() const {
  return maximum_of(options_) < hard_limit_of(options_) ? Limit::pool_maximum : Limit::hard_limit;
}

Growth Allocator::growth(const Tag& tag, std::size_t bytes, Purpose purpose) {
  const std::size_t granularity = device_.backend().granularity();
  if (device_bytes_ == 0) device_bytes_ = device_.memory().total;
  const std::size_t most = std::min({hard_limit_of(options_), maximum_of(options_), device_bytes_});
  std::size_t piece = std::min(kPoolPiece, most / kFewestPieces);
  if (purpose == Purpose::model) piece = std::clamp(2 * bytes / kFewestPieces, piece, kModelPiece);
  // There can be thousands of tags, and addresses for only hundreds of devices.
  std::size_t range = &tag == &untagged_
                          ? most
                          : std::min(most, 4 * (tag.pool.arena().reserved() + bytes + granularity));
  // Addresses count against `ulimit -v` even with no memory behind them.
  range = std::min(range, process_limit(RLIMIT_AS).value_or(SIZE_MAX) / 32);
  return {.room = room().bytes,
          .piece = std::max(std::bit_floor(piece), granularity),
          .range_bytes = round_up(range, granularity)};
}

void Allocator::persist(MutexLock& lock, std::size_t bytes, const Deadline& deadline,
                        const bool& capturing, const Attempt& attempt) {
  for (int retries = 0;; ++retries) {
    if (starving_)
      starving_ended_.wait_for(lock, kPrecedence, [&]() REQUIRES(mutex_) { return !starving_; });
    std::optional<Limit> limit = attempt(false);
    if (limit && might_find_room(bytes))
      limit = attempt_after_waiting(*limit, deadline, capturing, attempt);
    if (!limit) return;
    const AllocationFailure failure{&device_, bytes, accounts_.live(), reserved(), *limit, retries};
    if (retries == kMostRetries || !asks_for_retry(failure)) throw out_of_memory(failure);
    collect_gone_graphs();
  }
}

std::optional<Limit> Allocator::attempt_after_waiting(Limit limit, const Deadline& deadline,
                                                      bool capturing, const Attempt& attempt) {
  std::optional<Limit> outcome = limit;
  starving_ = true;
  const auto failure = failure_of([&] {
    mutex_.assume_held();
    for (int waits = 0; outcome && waits < kMostWaits; ++waits) {
      if (!settle(deadline, !capturing) && waits > 0) break;
      outcome = attempt(true);
    }
  });
  starving_ = false;
  starving_ended_.notify_all();
  if (failure) std::rethrow_exception(failure);
  return outcome;
}

/// So that a hopeless request neither waits nor empties the pool.
bool Allocator::might_find_room(std::size_t bytes) {
  const std::size_t live = awaiting_device_.empty() ? accounts_.live() : 0;
  const std::size_t most =
      std::min({round_up(hard_limit_of(options_), device_.backend().granularity()),
                maximum_of(options_), reserved() + free_within_cap(device_)});
  return bytes <= most - std::min(most, live);
}

bool Allocator::asks_for_retry(const AllocationFailure& failure) {
  static thread_local bool inside = false;
  if (!on_failure_ || inside) return false;
  const auto callback = on_failure_;
  bool retry = false;
  std::exception_ptr thrown;
  {
    const MutexUnlock unlocked(mutex_);
    inside = true;
    thrown = failure_of([&] { retry = (*callback)(failure); });
    inside = false;
  }
  if (!thrown) return retry;
  if (is_interruption(thrown)) std::rethrow_exception(thrown);
  callback_threw_ = true;
  log("the failure callback threw");
  return false;
}

OutOfMemory Allocator::out_of_memory(const AllocationFailure& failure) const {
  const std::uint64_t free = free_within_cap(device_);
  const std::string needs =
      text("the request needs {} on {}", human_bytes(failure.bytes), device_.name());
  const std::string usage =
      text("{} is live, in {} of memory", human_bytes(failure.live), human_bytes(failure.reserved));
  if (failure.limit == Limit::device) {
    return {device_.name(),
            failure.bytes,
            free,
            Limit::device,
            text("{} and {} is free: the device is full. In this process's manager {}", needs,
                 human_bytes(free), usage),
            "Nothing was allocated. `vramp ls` shows the resident bundles, and `vramp drop` frees "
            "one."};
  }
  const bool hard = failure.limit == Limit::hard_limit;
  const std::size_t cap = hard ? hard_limit_of(options_) : maximum_of(options_);
  const std::size_t left = cap - std::min(cap, failure.live);
  return {
      device_.name(),
      failure.bytes,
      left,
      failure.limit,
      text("{}, and {} of {} leaves {}: {}{}", needs,
           hard ? "the hard limit" : "the pool's maximum", human_bytes(cap), human_bytes(left),
           usage, failure.bytes <= left ? ", and the rest is scattered between live blocks" : ""),
      text("Nothing was allocated. The device itself has {} free. Free or park something, or "
           "install a higher limit.",
           human_bytes(free))};
}

/// Returns whether there was anything to wait for.
bool Allocator::settle(const Deadline& deadline, bool may_wait_for_device) {
  const TraceRange range("wait for freed memory");
  // The driver's pool, too, lets go only of memory whose work it has seen finish.
  const bool whole_device = may_wait_for_device && (!awaiting_device_.empty() || driver_pool_);
  if (whole_device) {
    release_after_device_wait([&] {
      await_device(device_, deadline);
      return true;
    });
  }
  std::vector<Pool::Fence> fences;
  for (auto& [name, tag] : tags_) {
    if (tag.state != Tag::State::awake) continue;
    for (Pool::Fence& fence : tag.pool.seal_all()) fences.push_back(std::move(fence));
  }
  {
    const MutexUnlock unlocked(mutex_);
    for (const Pool::Fence& fence : fences) await(device_, *fence, deadline);
  }
  for (auto& [name, tag] : tags_) tag.pool.clean_finished_batches();
  return !fences.empty();
}

void Allocator::release_after_device_wait(const std::function<bool()>& wait) {
  const std::vector<Address> addresses = std::exchange(awaiting_device_, {});
  bool finished = false;
  std::exception_ptr failure;
  {
    const MutexUnlock unlocked(mutex_);
    failure = failure_of([&] { finished = wait(); });
  }
  for (const Address address : addresses) {
    if (finished) {
      release(address);
    } else {
      awaiting_device_.push_back(address);
    }
  }
  if (failure) std::rethrow_exception(failure);
}

void Allocator::trim_all_but(const Tag* spared) {
  const TraceRange range("trim");
  for (auto& [name, tag] : tags_) {
    if (&tag != spared && tag.state == Tag::State::awake) tag.pool.trim();
  }
  if (driver_pool_) driver_pool_->trim();
}

std::size_t Allocator::trim(const Deadline& deadline) {
  MutexLock lock = enter();
  const std::size_t before = reserved();
  settle(deadline, true);
  trim_all_but(nullptr);
  return before - std::min(before, reserved());
}

bool Allocator::trim_finished(std::size_t keep) {
  const MutexLock lock = enter();
  Pool& pool = untagged_.pool;
  if (pool.arena().reserved() <= keep) return true;
  pool.seal_all();
  pool.clean_finished_batches();
  pool.trim(keep);
  return pool.seal_all().empty();
}

Statistics Allocator::statistics() {
  const MutexLock lock = enter();
  Statistics all{
      .live = accounts_.live(), .peak = accounts_.peak(), .reserved = reserved(), .tags = {}};
  for (const auto& [name, tag] : tags_) {
    const bool awake = tag.state == Tag::State::awake;
    if (awake) all.largest_free = std::max(all.largest_free, tag.pool.largest_free());
    if (&tag != &untagged_)
      all.tags[name] = {tag.live, tag.peak, tag.pool.arena().reserved(), !awake};
  }
  return all;
}

}  // namespace vramp::detail
