#include "ipc/peer.hpp"

#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "base/failure.hpp"
#include "base/newer_linux.hpp"
#include "base/resources.hpp"
#include "base/text.hpp"
#include "device/waiting.hpp"
#include "ipc/liveness_poller.hpp"

namespace vramp::detail {
namespace {

thread_local bool thread_is_failing = false;
std::atomic<bool> process_is_failing{false};

std::uint64_t clock_reading() {
  return static_cast<std::uint64_t>(Deadline::Clock::now().time_since_epoch().count());
}

/// Its last holder's kernels could otherwise write into what the next one does. Where the end of
/// that process cannot be seen, time has to do.
void outwait_kernels(const PeerSlot& peer_slot, std::string_view title, const Deadline& deadline) {
  if (peer_slot.may_have_kernels == 0) return;
  Descriptor process;
  if (peer_slot.pid_namespace == own_pid_namespace() &&
      static_cast<pid_t>(peer_slot.pid) != getpid()) {
    process = Descriptor(static_cast<int>(syscall(kSysPidfdOpen, peer_slot.pid.load(), 0)));
    if (!process && errno == ESRCH) return;
  }
  const std::chrono::nanoseconds longest = std::chrono::seconds(process ? 10 : 1);
  const std::uint64_t end = std::min(peer_slot.found_dead_at.load(), clock_reading()) +
                            static_cast<std::uint64_t>(longest.count());
  for (pollfd ended{process.get(), POLLIN, 0}; clock_reading() < end && poll(&ended, 1, 10) <= 0;)
    deadline.check(text("the end of a process that had {}", title));
}

}  // namespace

void set_this_thread_failing(bool failing) noexcept { thread_is_failing = failing; }
void set_process_failing() noexcept { process_is_failing = true; }

Peer::Peer(std::shared_ptr<NamedObject> object, ClearUp clear_up)
    : object_(std::move(object)),
      clear_up_(std::move(clear_up)),
      locks_(object_->open_for_locks()) {}

Peer::~Peer() {
  if (peer_slot_ == nullptr || !locks_) return;
  // It is still polled, since those streams may be waiting for a peer that dies.
  const bool drained =
      std::ranges::all_of(devices_, [](Device* device) { return device->backend().drain(); });
  end_polling(this);
  if (!drained && peer_slot_->is_pending()) return;  // To the others this is a death.
  if (drained) peer_slot_->may_have_kernels = 0;
  peer_slot_->found_dead_at = clock_reading();
  const bool has_failed = std::uncaught_exceptions() > 0 || thread_is_failing || process_is_failing;
  failure_of([&] {
    vacate(static_cast<std::size_t>(peer_slot_ - control().peer_slots.data()),
           has_failed ? Departure::died : Departure::closed);
  });
}

bool Peer::lock(std::size_t index, ByteLock kind) const {
  return try_lock_byte(locks_.get(), index, kind, object_->name());
}

bool Peer::try_join(std::uint64_t peer_slots, std::uint64_t progress, const Deadline& deadline) {
  clear_up_after_the_dead();
  std::vector<std::size_t> candidates;
  for_each_peer_slot(peer_slots, [&](std::size_t index) { candidates.push_back(index); });
  std::ranges::stable_partition(candidates, [&](std::size_t index) {
    const PeerSlot& peer_slot = control().peer_slots[index];
    return peer_slot.may_have_kernels == 0;
  });
  const auto taken = std::ranges::find_if(
      candidates, [&](std::size_t index) { return lock(index, ByteLock::exclusive); });
  if (taken == candidates.end()) return false;

  PeerSlot& peer_slot = control().peer_slots[*taken];
  vacate(*taken, Departure::died);
  outwait_kernels(peer_slot, object_->title(), deadline);
  peer_slot.reached = raise_to(peer_slot.queued, peer_slot.reached);
  peer_slot.pid = static_cast<std::uint64_t>(getpid());
  peer_slot.pid_namespace = own_pid_namespace();
  peer_slot.may_have_kernels = object_->record().device_uuid != "host" ? 1 : 0;
  peer_slot.progress = progress;
  peer_slot_ = &peer_slot;
  control().occupied |= std::uint64_t{1} << *taken;
  begin_polling(this, [this] {
    clear_up_after_the_dead();
    return true;
  });
  return true;
}

void Peer::join(std::uint64_t peer_slots, std::uint64_t progress, const Deadline& deadline) {
  if (try_join(peer_slots, progress, deadline)) return;
  throw Error(Errc::refused, object_->name(),
              text("{} is open {} times already, which is the most", object_->title(),
                   __builtin_popcountll(peer_slots)));
}

void Peer::clear_up_after_the_dead() {
  const std::uint64_t occupied = control().occupied;
  for (std::size_t index = 0; index < kPeerSlots; ++index) {
    // A vacant one can be pending again: a dead process's stream may still store an older value.
    const PeerSlot& peer_slot = control().peer_slots[index];
    if (&peer_slot == peer_slot_ || ((occupied >> index & 1U) == 0 && !peer_slot.is_pending()))
      continue;
    if (!lock(index, ByteLock::exclusive)) continue;
    vacate(index, Departure::died);
    std::ignore = lock(index, ByteLock::none);
  }
}

void Peer::vacate(std::size_t index, Departure departure) {
  PeerSlot& peer_slot = control().peer_slots[index];
  const std::uint64_t bit = std::uint64_t{1} << index;
  if ((control().occupied & bit) != 0) {
    if (departure == Departure::died) {
      peer_slot.found_dead_at = clock_reading();
      ++control().deaths;
    }
    clear_up_(index, departure);
  }
  raise_to(peer_slot.reached, peer_slot.queued);
  control().occupied &= ~bit;
  for (Bell& bell : control().bells) bell.ring();
}

void Peer::note_use_of(const Device& device) const noexcept {
  if (device.kind() == DeviceKind::cuda && peer_slot_->may_have_kernels == 0)
    peer_slot_->may_have_kernels = 1;
}

void Peer::enlist(Device& device, StreamView stream) {
  if (device.kind() == DeviceKind::cuda && (stream.state() == nullptr || stream.state()->exposed) &&
      device.backend().borrow_stream(stream.native_handle(HandleUse::never_captured))->capture()) {
    throw Error(Errc::refused, object_->name(),
                text("a stream that is being captured cannot use {}", object_->title()),
                "Do that before or after the graph's launch.");
  }
  object_->prepare_for(device);
  note_use_of(device);
  const MutexLock guard(mutex_);
  devices_.insert(&device);
}

void Peer::store_in_order(Device& device, StreamView stream, SharedWord& word,
                          std::uint64_t previous, std::uint64_t value) {
  enlist(device, stream);
  with_stream(device, stream, [&](BackendStream& queue) {
    if (word < previous) queue.await_word(word, previous);
    queue.store_word(word, value);
  });
}

std::uint64_t Peer::signal(Device& device, StreamView stream) {
  const std::uint64_t last = peer_slot_->queued;
  store_in_order(device, stream, peer_slot_->reached, last, last + 1);
  return peer_slot_->queued = last + 1;
}

void Peer::await_on(Device& device, StreamView stream, PeerSlot& peer_slot, std::uint64_t value) {
  if (peer_slot.reached >= value) return;
  enlist(device, stream);
  with_stream(device, stream,
              [&](BackendStream& queue) { queue.await_word(peer_slot.reached, value); });
}

void await_stream(Device& device, StreamView stream, const Deadline& deadline) {
  with_stream(device, stream, [&](BackendStream& queue) {
    // The driver's own wait spins too, and a sleep would add a tenth of a millisecond.
    if (!deadline.next_check() ||
        !spin_for(std::chrono::milliseconds(2), [&] { return queue.done(); }))
      await(device, queue, deadline);
  });
}

}  // namespace vramp::detail
