#include "ipc/writer_state.hpp"

#include <algorithm>
#include <bitset>

#include "base/failure.hpp"
#include "base/text.hpp"

namespace vramp::detail {

WriterState::WriterState(const std::shared_ptr<NamedObject>& channel, WaitMode wait_mode,
                         std::chrono::nanoseconds patience, const Deadline& deadline)
    : ring(*channel),
      peer_(channel,
            [this](std::size_t peer_slot, Departure how) { ring.clear_up(peer_slot, how); }),
      waiting_{wait_mode, channel->title(), ring.is_stream_ordered},
      copier(ring, peer_),
      readiness(ring.for_writer(), {WaitMode::sleep, channel->title(), ring.is_stream_ordered},
                [this] { return free_slot() || is_deserted(); }) {
  for (const auto start = Deadline::Clock::now(); !peer_.try_join(kWritersPeerSlot, 0, deadline);) {
    if (Deadline::Clock::now() - start > patience) {
      throw Error(
          Errc::already_exists, channel->name(),
          text("{} has a writer already, process {}", channel->title(), ring.writer().pid.load()));
    }
    deadline.check(channel->title());
    std::this_thread::sleep_for(std::chrono::microseconds(200));
  }
  term_ = ring.body.writers.word;
  peer_.peer_slot().progress = term_ + 1;
  seen_departures_ = ring.body.readers.word.load();
  last_ = ring.body.newest / kMostSlots;
  if (!ring.is_queue) return;
  for (const SlotHeader& header : ring.headers)
    last_ = std::max(last_.load(), header.sequence.load());
}

std::optional<std::size_t> WriterState::free_slot() const noexcept {
  if (!ring.is_queue) return unheld_slot();
  // The readers' words are looked at only when the ring seems full.
  const std::uint64_t next = last_ + 1;
  if (next > floor_ + ring.headers.size() &&
      next > raise_to(floor_, ring.raise_floor()) + ring.headers.size())
    return std::nullopt;
  return next % ring.headers.size();
}

// A reader notes its slot and then checks that it is still the newest. So one that is neither the
// newest nor noted will not be read.
std::optional<std::size_t> WriterState::unheld_slot() const noexcept {
  const std::size_t newest = ring.body.newest % kMostSlots;
  std::bitset<kMostSlots + 1> held;
  for_each_peer_slot(ring.readers(), [&](std::size_t index) {
    held[ring.control.peer_slots[index].progress % held.size()] = true;
  });
  for (std::size_t step = 1; step < ring.headers.size(); ++step) {
    if (const std::size_t slot = (newest + step) % ring.headers.size(); !held[slot + 1])
      return slot;
  }
  return std::nullopt;
}

bool WriterState::is_deserted() const noexcept {
  return ring.readers() == 0 && ring.body.readers.word != seen_departures_;
}

std::optional<std::size_t> WriterState::await_slot(const Deadline* deadline) {
  std::optional<std::size_t> slot = free_slot();
  bool deserted = false;
  const auto is_over = [&] {
    deserted = is_deserted();  // First, since a reader may make room and then leave.
    slot = free_slot();
    return slot || deserted;
  };
  if (!slot && !is_over() && deadline != nullptr)
    ring.for_writer().await(is_over, waiting_, *deadline);
  if (slot || !deserted) return slot;
  seen_departures_ = ring.body.readers.word.load();
  throw ring.departure_of("the last reader", seen_departures_ % 2 != 0);
}

std::byte* WriterState::borrow(StreamView stream, const Deadline* deadline) {
  ring.object.require_own();
  if (drafting_.exchange(true)) {
    throw Error(Errc::refused, ring.object.name(),
                text("the writer of {} has a slot already", ring.object.title()),
                "Publish that, or let go of it, first.");
  }
  stream_ = {};
  try {
    if (const auto slot = await_slot(deadline)) {
      // A message that nobody read may still be being written, on another stream.
      const SlotHeader& header = ring.headers[*slot];
      if (!stream.empty()) {
        stream_device_ = &ring.prepare_for(stream);
        peer_.note_use_of(*stream_device_);
        if (ring.is_stream_ordered)
          peer_.await_on(*stream_device_, stream, ring.writer(), header.signal);
      } else if (ring.is_stream_ordered) {
        ring.for_writer().await([&] { return ring.is_settled(header); }, waiting_,
                                deadline != nullptr ? *deadline : Deadline());
      }
      slot_ = *slot;
      stream_ = stream;
      return ring.data_of(slot_);
    }
  } catch (...) {
    abandon();
    throw;
  }
  abandon();
  return nullptr;
}

void WriterState::require_fit(std::size_t bytes) const {
  if (bytes <= ring.slot_bytes) return;
  throw Error(Errc::too_large, ring.object.name(),
              text("a message of {} bytes does not fit in {}, whose slots have {}", bytes,
                   ring.object.title(), ring.slot_bytes));
}

std::uint64_t WriterState::publish(std::size_t bytes, const Deadline& deadline) {
  ring.object.require_own();
  require_fit(bytes);
  std::uint64_t signal = 0;
  if (!stream_.empty() && ring.is_stream_ordered) {
    signal = peer_.signal(*stream_device_, stream_);
  } else if (!stream_.empty()) {
    await_stream(*stream_device_, stream_, deadline);
  }
  constexpr auto kRelaxed = std::memory_order_relaxed;
  const std::uint64_t sequence = last_ + 1;
  const auto now = Deadline::Clock::now().time_since_epoch().count();
  SlotHeader& header = ring.headers[slot_];
  header.bytes.store(bytes, kRelaxed);
  header.time.store(static_cast<std::uint64_t>(now), kRelaxed);
  header.signal.store(signal, kRelaxed);
  header.torn.store(0, kRelaxed);
  header.term.store(term_, kRelaxed);
  header.sequence.store(sequence, std::memory_order_release);
  if (!ring.is_queue) ring.body.newest = (sequence * kMostSlots) + slot_;
  last_.store(sequence, kRelaxed);
  ring.for_readers().ring();
  end_draft();
  return sequence;
}

void WriterState::abandon() noexcept {
  if (ring.device.backend().fork_guard().inherited()) return;
  if (!stream_.empty()) failure_of([&] { await_stream(*stream_device_, stream_, {}); });
  end_draft();
}

void WriterState::end_draft() noexcept {
  drafting_.store(false, std::memory_order_release);
  readiness.review();
}

}  // namespace vramp::detail
