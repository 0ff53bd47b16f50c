#include "vramp/shared_event.hpp"

#include <algorithm>

#include "base/mutex.hpp"
#include "base/text.hpp"
#include "ipc/peer.hpp"

// Each peer counts its own records in its peer slot, so only its own streams store there.

namespace vramp {
namespace detail {

// NOLINTNEXTLINE(misc-use-internal-linkage): EventState has it.
struct EventBody {
  SharedWord count;
  SharedWord lost_before;  ///< One more than the count when a record was last lost.
  SharedWord desertions;   ///< Deaths of those that a record could be expected from.
};

namespace {

void clear_up_event(Control& control, EventBody& body, std::size_t index, Departure departure) {
  if (departure == Departure::closed) return;
  const PeerSlot& peer_slot = control.peer_slots[index];
  if (peer_slot.is_pending()) raise_to(body.lost_before, body.count + 1);
  // `progress` says that a peer has recorded. Until one has, any might have been about to.
  bool any_has_recorded = false;
  for_each_peer_slot(control.occupied, [&](std::size_t other) {
    any_has_recorded |= control.peer_slots[other].progress != 0;
  });
  if (peer_slot.progress != 0 || !any_has_recorded || __builtin_popcountll(control.occupied) <= 2)
    ++body.desertions;
}

}  // namespace

class EventState {
 public:
  EventState(const std::shared_ptr<NamedObject>& object, const Deadline& deadline)
      : body_(object->body<EventBody>()),
        peer_(object, [&control = object->control(), &body = body_](std::size_t index,
                                                                    Departure departure) {
          clear_up_event(control, body, index, departure);
        }) {
    if (!object->traits().legacy.handle.empty())
      throw Error(Errc::wrong_type, object->name(),
                  text("{} is a CUDA event of CarmaIPCS", object->title()));
    peer_.join(~std::uint64_t{0}, 0, deadline);
    seen_desertions_ = body_.desertions.load();
    if (const std::uint64_t lost = body_.lost_before; lost <= body_.count) seen_loss_ = lost;
  }

  std::uint64_t record(StreamView stream) {
    peer_.object().require_own();
    peer_.peer_slot().progress = 1;
    if (!stream.empty()) {
      const MutexLock lock(recording_);
      peer_.signal(device_of(stream), stream);
    }
    const std::uint64_t number = ++body_.count;
    bell().ring();
    return number;
  }

  void wait(StreamView stream, std::uint64_t number, const Deadline& deadline) {
    if (stream.empty())
      throw Error(Errc::invalid_argument, peer_.object().name(), "no stream was given");
    await_number(number, deadline);
    report_loss();
    Device& device = device_of(stream);
    for_each_peer_slot(peer_.control().occupied, [&](std::size_t index) {
      PeerSlot& peer_slot = peer_.control().peer_slots[index];
      peer_.await_on(device, stream, peer_slot, peer_slot.queued);
    });
  }

  void synchronize(std::uint64_t number, const Deadline& deadline) {
    await_number(number, deadline);
    for_each_peer_slot(peer_.control().occupied, [&](std::size_t index) {
      const PeerSlot& peer_slot = peer_.control().peer_slots[index];
      bell().await([&, value = peer_slot.queued.load()] { return peer_slot.reached >= value; },
                   {WaitMode::sleep, peer_.object().title(), true}, deadline);
    });
    report_loss();
  }

  [[nodiscard]] std::uint64_t count() const {
    peer_.object().require_own();
    return body_.count;
  }

  [[nodiscard]] bool done() {
    peer_.object().require_own();
    if (std::ranges::any_of(peer_.control().peer_slots, &PeerSlot::is_pending)) return false;
    report_loss();
    return true;
  }

 private:
  [[nodiscard]] Bell& bell() const { return peer_.control().bells[0]; }

  void await_number(std::uint64_t number, const Deadline& deadline) {
    const std::uint64_t seen = seen_desertions_;
    bell().await([&] { return count() >= number || body_.desertions != seen; },
                 {WaitMode::sleep, peer_.object().title()}, deadline);
    if (body_.count >= number) return;
    seen_desertions_ = body_.desertions.load();
    throw died(text("before record {}", number));
  }

  void report_loss() {
    const std::uint64_t lost = body_.lost_before;
    if (seen_loss_.exchange(lost) == lost) return;
    seen_desertions_ = body_.desertions.load();
    throw died("before its stream reached its record");
  }

  [[nodiscard]] Error died(std::string_view when) const {
    return {Errc::peer_died, peer_.object().name(),
            text("a peer of {} died {}", peer_.object().title(), when)};
  }

  EventBody& body_;
  Peer peer_;
  Mutex recording_;  // It keeps this process's records in order, in the shared words.
  std::atomic<std::uint64_t> seen_loss_{0};
  std::atomic<std::uint64_t> seen_desertions_{0};
};

}  // namespace detail

SharedEvent::SharedEvent(std::shared_ptr<detail::EventState> state) noexcept
    : state_(std::move(state)) {}

SharedEvent SharedEvent::create(std::string_view name, const CreateOptions& options) {
  using namespace detail;
  return SharedEvent(std::make_shared<EventState>(
      NamedObject::create(name, {{.kind = Kind::event}, sizeof(EventBody)}, options),
      options.deadline));
}

SharedEvent SharedEvent::open(std::string_view name, const OpenOptions& options) {
  using namespace detail;
  return SharedEvent(std::make_shared<EventState>(NamedObject::open(name, Kind::event, options),
                                                  options.deadline));
}

std::uint64_t SharedEvent::record(StreamView stream) { return state_->record(stream); }

void SharedEvent::wait(StreamView stream, std::uint64_t number, const Deadline& deadline) {
  state_->wait(stream, number, deadline);
}

void SharedEvent::synchronize(std::uint64_t number, const Deadline& deadline) {
  state_->synchronize(number, deadline);
}

std::uint64_t SharedEvent::count() const { return state_->count(); }
bool SharedEvent::done() const { return state_->done(); }

}  // namespace vramp
