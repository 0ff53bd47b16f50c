#include "snapshot/prefill.hpp"

#include <algorithm>
#include <deque>
#include <utility>

#include "base/failure.hpp"
#include "base/sizes.hpp"
#include "base/thread.hpp"
#include "device/account.hpp"

namespace vramp::detail {

Prefill::Prefill(WorkerLink& worker, Device& gpu, std::vector<WorkerPiece> pieces,
                 std::uint64_t leave_free, std::vector<Descriptor> filled)
    : worker_(worker),
      gpu_(gpu),
      pieces_(std::move(pieces)),
      states_(filled.size(), State::settled),
      filled_(std::move(filled)),
      leave_free_(leave_free) {
  const MutexLock lock(mutex_);
  states_.resize(pieces_.size());
  filled_.resize(pieces_.size());
  thread_ = start_thread("vramp-prefill", [this] {
    if (failure_of([this] { run(); })) worker_.disconnect();
    const MutexLock end(mutex_);
    has_ended_ = true;
    changed_.notify_all();
  });
  report_filled();
}

Prefill::~Prefill() {
  MutexLock lock(mutex_);
  has_ended_ = true;
  changed_.notify_all();
  lock.unlock();
  thread_.join();
  account()->note_prefilled(gpu_, 0);
}

Descriptor Prefill::take() {
  MutexLock lock(mutex_);
  const std::size_t index = with_room_++;
  leave_free_ = 0;
  changed_.notify_all();
  changed_.wait(lock,
                [&]() REQUIRES(mutex_) { return has_ended_ || states_[index] == State::settled; });
  Descriptor taken = std::exchange(filled_[index], {});
  report_filled();
  return taken;
}

void Prefill::report_filled() {
  std::uint64_t bytes = 0;
  for (std::size_t i = 0; i < pieces_.size(); ++i) bytes += filled_[i] ? pieces_[i].bytes : 0;
  account()->note_prefilled(gpu_, bytes);
}

// The grants of pieces that take() has not reached stay unspent, so the keeper goes on counting
// them.
std::optional<std::size_t> Prefill::next_to_ask() {
  const auto index =
      static_cast<std::size_t>(std::ranges::find(states_, State::waiting) - states_.begin());
  if (index == pieces_.size()) return std::nullopt;
  std::uint64_t needed = leave_free_;
  for (std::size_t i = with_room_; i <= index; ++i) needed += pieces_[i].bytes;
  return account()->has_room_for_wake(gpu_, needed) ? std::optional(index) : std::nullopt;
}

void Prefill::run() {
  using namespace std::chrono_literals;
  struct Asked {
    std::size_t index;
    bool leaves_room;
  };
  std::deque<Asked> asked;
  // A restore holds up the worker's calls of the driver for milliseconds at a time, so the link
  // needs a long queue. The requests also have to fit in the socket's buffer.
  const auto is_queue_short = [&] {
    std::uint64_t bytes = 0;
    std::size_t copies = 0;
    for (const Asked& one : asked) {
      bytes += pieces_[one.index].bytes;
      copies += pieces_[one.index].copies.size() + 32;
    }
    return bytes < 3 * kGiB && copies < 2500;
  };
  auto owed_since = Deadline::Clock::now();
  auto next_ask = owed_since;
  MutexLock lock(mutex_);
  const auto is_settled = [](State state) { return state == State::settled; };
  while (!has_ended_ && worker_.is_connected() && !std::ranges::all_of(states_, is_settled)) {
    if (asked.empty()) owed_since = Deadline::Clock::now();
    const bool may_ask =
        is_queue_short() && (leave_free_ == 0 || Deadline::Clock::now() >= next_ask);
    if (const auto index = may_ask ? next_to_ask() : std::nullopt) {
      const WorkerPiece& piece = pieces_[*index];
      worker_.send({WorkerRequest::Verb::fill, {}, piece.bytes, piece.copies, leave_free_});
      states_[*index] = State::asked;
      asked.push_back({*index, leave_free_ > 0});
      continue;
    }
    if (asked.empty()) {
      changed_.wait_for(lock, 1ms);
      continue;
    }
    lock.unlock();
    std::optional<Packet> reply = worker_.receive(1ms, owed_since);
    lock.lock();
    if (!reply) continue;
    owed_since = Deadline::Clock::now();
    const auto [index, leaves_room] = asked.front();
    asked.pop_front();
    if (!reply->descriptors.empty()) filled_[index] = std::move(reply->descriptors.front());
    // It may only have lacked room beside the context's, and more may come free.
    const bool tries_again = !filled_[index] && leaves_room;
    states_[index] = tries_again ? State::waiting : State::settled;
    report_filled();
    if (tries_again) next_ask = owed_since + 5ms;
    changed_.notify_all();
  }
  if (!asked.empty()) worker_.disconnect();  // The replies would hold GPU memory.
}

}  // namespace vramp::detail
