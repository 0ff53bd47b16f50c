#include "ipc/reader_state.hpp"

#include "base/failure.hpp"
#include "base/text.hpp"

namespace vramp::detail {

ReaderState::ReaderState(const std::shared_ptr<NamedObject>& channel, WaitMode wait_mode,
                         const Deadline& deadline)
    : ring(*channel),
      peer_(channel,
            [this](std::size_t peer_slot, Departure how) { ring.clear_up(peer_slot, how); }),
      waiting_{wait_mode, channel->title()},
      released_early_(ring.headers.size()),
      copier(ring, peer_),
      readiness(ring.for_readers(), {WaitMode::sleep, channel->title()},
                [this] { return has_news(); }) {
  peer_.join(kReadersPeerSlots, ring.is_queue ? ring.raise_floor() : 0, deadline);
  if (ring.is_queue) {
    peer_.peer_slot().progress = released_ = last_ = ring.body.floor.load();
  } else {
    last_ = std::max<std::uint64_t>(ring.body.newest / kMostSlots, 1) - 1;
  }
  delivered_ = last_;
  const std::uint64_t departures = ring.body.writers.word;
  const std::uint64_t term = ring.writer().progress;  // That of one who is leaving is older.
  const bool has_writer = ring.has_writer() && (term == 0 || term > departures);
  seen_departures_ = has_writer ? departures : Departures::before_last(departures);
  ring.for_writer().ring();
}

bool ReaderState::has_message() const noexcept {
  const std::uint64_t next = last_ + 1;
  if (!ring.is_queue) return ring.body.newest / kMostSlots >= next;
  return ring.headers[next % ring.headers.size()].sequence == next;
}

bool ReaderState::has_news() const noexcept {
  return has_message() || ring.body.writers.word > seen_departures_;
}

void ReaderState::report_departure() {
  const std::uint64_t departures = ring.body.writers.word;
  if (has_message()) return;
  const std::uint64_t seen = seen_departures_.exchange(departures);
  if (seen == departures) return;
  readiness.review();
  throw ring.departure_of("the writer", Departures::has_death(seen, departures));
}

void ReaderState::prepare_to_borrow(StreamView stream) const {
  ring.object.require_own();
  require_no_hold();
  if (!stream.empty()) peer_.note_use_of(ring.prepare_for(stream));
}

void ReaderState::require_no_hold() const {
  if (!holding_) return;
  throw Error(Errc::refused, ring.object.name(),
              text("a reader of {} has one message at a time", ring.object.title()),
              "Release the last one first.");
}

Delivery ReaderState::borrow(StreamView stream, const Deadline& deadline, std::size_t capacity) {
  prepare_to_borrow(stream);
  for (;;) {
    await_news(deadline);
    if (auto delivery = take(stream, deadline, capacity)) return std::move(*delivery);
  }
}

std::optional<Delivery> ReaderState::try_borrow(StreamView stream) {
  prepare_to_borrow(stream);
  while (has_news()) {
    if (auto delivery = take(stream, {}, SIZE_MAX)) return delivery;
  }
  return std::nullopt;
}

std::optional<Delivery> ReaderState::take(StreamView stream, const Deadline& deadline,
                                          std::size_t capacity) {
  auto delivery = ring.is_queue ? take_next(stream, deadline, capacity)
                                : take_newest(stream, deadline, capacity);
  readiness.review();
  if (!delivery) report_departure();
  return delivery;
}

void ReaderState::await_news(const Deadline& deadline) const {
  const std::uint64_t next = last_ + 1;
  const std::size_t slot = next % ring.headers.size();
  const SharedWord& watched = ring.is_queue ? ring.headers[slot].sequence : ring.body.newest;
  const std::uint64_t least = ring.is_queue ? next : next * kMostSlots;
  // A short message then comes from the writer's cache beside its header, instead of after it.
  const void* const early = ring.is_queue && ring.device.kind() == DeviceKind::host
                                ? ring.data_of(slot)
                                : static_cast<const void*>(&watched);
  ring.for_readers().await(
      [&, seen = seen_departures_.load()] {
        __builtin_prefetch(early);
        return watched >= least || ring.body.writers.word > seen;
      },
      waiting_, deadline);
}

std::optional<Delivery> ReaderState::take_next(StreamView stream, const Deadline& deadline,
                                               std::size_t capacity) {
  const std::uint64_t next = last_ + 1;
  const std::size_t slot = next % ring.headers.size();
  const SlotHeader& header = ring.headers[slot];
  if (header.sequence != next) return std::nullopt;
  if (stream.empty()) await_settled(header, deadline);
  const MutexLock lock(mutex_);
  if (last_ + 1 != next) return std::nullopt;  // Another thread has it.
  auto delivery = deliver(slot, stream, capacity);
  if (!delivery) give_back(next, {});
  return delivery;
}

std::optional<Delivery> ReaderState::take_newest(StreamView stream, const Deadline& deadline,
                                                 std::size_t capacity) {
  const MutexLock lock(mutex_);
  require_no_hold();
  if (!has_message()) return std::nullopt;
  await_own_releases(deadline);
  SharedWord& held = peer_.peer_slot().progress;
  std::size_t slot = 0;
  for (std::uint64_t noted = 0, newest = 0; (newest = ring.body.newest) != noted; noted = newest) {
    slot = newest % kMostSlots % ring.headers.size();
    held = slot + 1;
  }
  std::optional<Delivery> delivery;
  const auto failure = failure_of([&] {
    mutex_.assume_held();
    if (stream.empty()) await_settled(ring.headers[slot], deadline);
    delivery = deliver(slot, stream, capacity);
  });
  holding_ = delivery.has_value();
  if (!delivery) give_back(0, {});
  if (failure) std::rethrow_exception(failure);
  return delivery;
}

/// Nothing for a message that is known to be torn. If it throws, the message is not taken.
std::optional<Delivery> ReaderState::deliver(std::size_t slot, StreamView stream,
                                             std::size_t capacity) {
  const SlotHeader& header = ring.headers[slot];
  const std::uint64_t sequence = header.sequence;
  if (header.torn != 0) {
    last_ = sequence;
    return std::nullopt;
  }
  const std::size_t bytes = std::min<std::size_t>(header.bytes, ring.slot_bytes);
  if (bytes > capacity) {
    throw Error(Errc::too_large, ring.object.name(),
                text("message {} of {} has {} bytes, and there is room for {}", sequence,
                     ring.object.title(), bytes, capacity),
                "It is still there.");
  }
  if (!stream.empty() && header.signal != 0)
    peer_.await_on(ring.prepare_for(stream), stream, ring.writer(), header.signal);
  Delivery delivery;
  delivery.data_ = ring.data_of(slot);
  delivery.slot_ = slot;
  delivery.stream_ = stream;
  delivery.info_ = {bytes, sequence, sequence - std::min(sequence, delivered_ + 1),
                    Deadline::Clock::time_point(Deadline::Clock::duration(header.time))};
  delivery.reader_ = shared_from_this();
  delivered_ = sequence;
  last_.store(sequence, std::memory_order_release);
  raise_to(seen_departures_, header.term);  // It has a new writer already, and so carries on.
  return delivery;
}

void ReaderState::await_settled(const SlotHeader& header, const Deadline& deadline) const {
  if (!ring.is_stream_ordered) return;
  ring.for_readers().await([&] { return ring.is_settled(header); },
                           {waiting_.how, waiting_.subject, true}, deadline);
}

void ReaderState::await_own_releases(const Deadline& deadline) const {
  if (!ring.is_stream_ordered) return;
  ring.for_readers().await([&] { return peer_.peer_slot().progress == released_; },
                           {waiting_.how, waiting_.subject, true}, deadline);
}

bool ReaderState::release(const Delivery& delivery, const Deadline& deadline) {
  ring.object.require_own();
  const SlotHeader& header = ring.headers[delivery.slot_];
  const std::uint64_t sequence = delivery.info_.sequence;
  StreamView stream = delivery.stream_;
  await_settled(header, deadline);
  const bool is_whole = stream.empty() || header.torn == 0;
  // Only the oldest of a queue can be left to a stream, since progress is one number.
  const bool is_left_to_stream =
      ring.is_stream_ordered && (!ring.is_queue || sequence == released_ + 1);
  if (!stream.empty() && !is_left_to_stream) {
    await_stream(ring.prepare_for(stream), stream, deadline);
    stream = {};
  }
  const MutexLock lock(mutex_);
  give_back(sequence, stream);
  return is_whole;
}

void ReaderState::release_anyhow(const Delivery& delivery) noexcept {
  if (ring.device.backend().fork_guard().inherited()) return;
  if (!failure_of([&] { release(delivery, {}); })) return;
  failure_of([&] {
    const MutexLock lock(mutex_);
    peer_.peer_slot().progress = released_.load();  // Its streams run no more.
    give_back(delivery.info_.sequence, {});
  });
}

void ReaderState::give_back(std::uint64_t sequence, StreamView stream) {
  const std::size_t slots = ring.headers.size();
  if (ring.is_queue && sequence != released_ + 1) {
    released_early_[sequence % slots] = true;
    return;
  }
  std::uint64_t progress = 0;
  if (ring.is_queue) {
    for (progress = sequence; released_early_[(progress + 1) % slots];) ++progress;
  }
  if (!stream.empty()) {
    peer_.store_in_order(ring.prepare_for(stream), stream, peer_.peer_slot().progress, released_,
                         progress);
  } else {
    if (ring.is_queue) await_own_releases({});
    peer_.peer_slot().progress.store(progress, std::memory_order_release);
  }
  for (std::uint64_t early = sequence + 1; early <= progress; ++early)
    released_early_[early % slots] = false;
  released_.store(progress, std::memory_order_release);
  holding_.store(false, std::memory_order_relaxed);
  ring.for_writer().ring();
}

MessageInfo ReaderState::read(void* target, std::size_t capacity, const Deadline& deadline) {
  ring.object.require_own();
  copier.require_usable(target, capacity);  // Afterwards the message would be lost.
  Delivery delivery = borrow({}, deadline, capacity);
  copier.copy_out(target, delivery.data(), delivery.info().bytes);
  delivery.release();
  return delivery.info();
}

Error ReaderState::torn(const Delivery& delivery) const {
  return {Errc::peer_died, ring.object.name(),
          text("message {} of {} is invalid: the writer died before it was whole",
               delivery.info().sequence, ring.object.title()),
          "Discard what was made from it."};
}

}  // namespace vramp::detail
