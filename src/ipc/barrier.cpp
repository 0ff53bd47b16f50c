#include "vramp/barrier.hpp"

#include "base/text.hpp"
#include "ipc/barrier_state.hpp"

namespace vramp {
namespace detail {

void BarrierState::Body::spoil(Fault fault) {
  for (Round now = round;;) {
    if (static_cast<Fault>(now.fault) == Fault::canceled) return;
    if (static_cast<Fault>(now.fault) == Fault::died) {
      move_on_from(now);
      if (fault == Fault::died) return;
      now = round;
      continue;
    }
    Round spoiled = now;
    spoiled.fault = static_cast<unsigned>(fault) & 3U;
    if (round.compare_exchange_weak(now, spoiled)) now = spoiled;
  }
}

void BarrierState::Body::move_on_from(Round spoiled) {
  broken[spoiled.breaks % broken.size()] = spoiled;
  round.compare_exchange_strong(
      spoiled, {static_cast<std::uint16_t>(spoiled.breaks + 1), 0, spoiled.passes, 0});
}

Blueprint BarrierState::blueprint(std::size_t parties) {
  if (parties == 0 || parties > UINT16_MAX) {
    throw Error(Errc::invalid_argument, "barrier",
                text("a barrier is for 1 to {} parties, not {}", UINT16_MAX, parties));
  }
  return {{.kind = Kind::barrier, .count = parties}, sizeof(Body)};
}

BarrierState::BarrierState(const std::shared_ptr<NamedObject>& object, const Deadline& deadline)
    : body_(object->body<Body>()),
      peer_(object, [&body = body_](std::size_t /*peer_slot*/, Departure departure) {
        if (departure == Departure::died) body.spoil(Fault::died);
      }) {
  static_assert(std::atomic<Round>::is_always_lock_free);
  peer_.join(~std::uint64_t{0}, 0, deadline);
  seen_breaks_ = body_.round.load().breaks;
}

std::optional<BarrierState::Round> BarrierState::arrive() {
  std::uint16_t seen = seen_breaks_;
  for (Round now = body_.round;;) {
    if (now.fault != 0) raise(static_cast<Fault>(now.fault));
    for (; seen != now.breaks; seen_breaks_ = ++seen) {
      if (static_cast<Fault>(body_.broken[seen % body_.broken.size()].load().fault) == Fault::died)
        raise(Fault::died);
    }
    Round next = now;
    const bool is_last = ++next.arrived >= object().traits().count;
    if (is_last) {
      next.arrived = 0;
      ++next.passes;
    }
    if (body_.round.compare_exchange_weak(now, next))
      return is_last ? std::nullopt : std::optional(next);
  }
}

std::optional<BarrierState::Fault> BarrierState::outcome_of(Round joined, Round now) const {
  if (now.breaks != joined.breaks) now = body_.broken[joined.breaks % body_.broken.size()];
  if (now.passes != joined.passes) return Fault::none;
  return now.fault != 0 ? std::optional(static_cast<Fault>(now.fault)) : std::nullopt;
}

std::optional<BarrierState::Fault> BarrierState::withdraw_from(Round joined) {
  for (Round now = body_.round;;) {
    if (const auto outcome = outcome_of(joined, now)) return outcome;
    Round next = now;
    --next.arrived;
    if (body_.round.compare_exchange_weak(now, next)) return std::nullopt;
  }
}

void BarrierState::wait(const Deadline& deadline, WaitMode how) {
  object().require_own();
  Bell& bell = peer_.control().bells[0];
  const auto joined = arrive();
  if (!joined) {
    bell.ring();
    return;
  }
  std::optional<Fault> outcome;
  try {
    bell.await([&] { return (outcome = outcome_of(*joined, body_.round)).has_value(); },
               {how, object().title()}, deadline);
  } catch (const Error& error) {
    outcome = withdraw_from(*joined);
    if (!outcome || error.code() != Errc::timed_out) throw;
  }
  if (outcome != Fault::none) raise(outcome.value_or(Fault::canceled));
}

void BarrierState::raise(Fault fault) {
  if (fault == Fault::canceled)
    throw Error(Errc::canceled, object().name(), text("{} is canceled", object().title()));
  if (const Round now = body_.round; static_cast<Fault>(now.fault) == Fault::died)
    body_.move_on_from(now);
  seen_breaks_ = body_.round.load().breaks;
  throw Error(Errc::peer_died, object().name(), text("a peer of {} died", object().title()),
              "The round starts anew, and can be waited for again.");
}

void BarrierState::cancel() {
  object().require_own();
  body_.spoil(Fault::canceled);
  peer_.control().bells[0].ring();
}

void BarrierState::reset() {
  object().require_own();
  if (const Round now = body_.round; now.fault != 0) body_.move_on_from(now);
}

}  // namespace detail

Barrier::Barrier(std::shared_ptr<detail::BarrierState> state) noexcept : state_(std::move(state)) {}

Barrier Barrier::create(std::string_view name, std::size_t parties, const CreateOptions& options) {
  using namespace detail;
  return Barrier(std::make_shared<BarrierState>(
      NamedObject::create(name, BarrierState::blueprint(parties), options), options.deadline));
}

Barrier Barrier::open(std::string_view name, const OpenOptions& options) {
  using namespace detail;
  return Barrier(std::make_shared<BarrierState>(NamedObject::open(name, Kind::barrier, options),
                                                options.deadline));
}

void Barrier::wait(const Deadline& deadline, WaitMode how) { state_->wait(deadline, how); }
void Barrier::cancel() { state_->cancel(); }
void Barrier::reset() { state_->reset(); }
std::size_t Barrier::parties() const noexcept { return state_->object().traits().count; }

}  // namespace vramp
