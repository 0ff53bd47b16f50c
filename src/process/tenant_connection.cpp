// The Tenant's thread, which watches the process and talks to the keeper.

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <utility>

#include "base/log.hpp"
#include "base/text.hpp"
#include "base/wire.hpp"
#include "device/gate.hpp"
#include "device/mappings.hpp"
#include "process/suspender.hpp"
#include "process/tenant.hpp"
#include "protocol/lease.hpp"

namespace vramp::detail {
namespace {

std::int64_t milliseconds_from(Deadline::Clock::time_point start) {
  return std::chrono::duration_cast<std::chrono::milliseconds>(Deadline::Clock::now() - start)
      .count();
}

/// The keeper counts the times on by itself.
std::string gist_of(TenantReport report) {
  report.idle_ms = report.idle_ms == kNever ? kNever : 0;
  report.running_ms = 0;
  return encode_message(report);
}

/// How long the keeper has left a want without a word.
class Silence {
 public:
  // A long step means that this process was itself stopped, which is not the keeper's fault.
  void count(bool is_wanting) {
    const auto now = Deadline::Clock::now();
    const auto step = now - std::exchange(counted_until_, now);
    if (is_wanting) length_ += std::min<Deadline::Clock::duration>(step, std::chrono::seconds(1));
  }

  [[nodiscard]] bool is_too_long() const { return length_ >= kLongestSilence; }

 private:
  Deadline::Clock::time_point counted_until_ = Deadline::Clock::now();
  Deadline::Clock::duration length_{};
};

void announce_stopped_keeper(const KeeperConnection& keeper) {
  std::fputs(
      text("vramp: the keeper, process {}, has not answered for {} s. Until it does, process "
           "{} goes by what the GPU has free.\n",
           peer_of(keeper.socket()).pid, kLongestSilence.count(), getpid())
          .c_str(),
      stderr);
}

}  // namespace

void Tenant::observe() {
  using namespace std::chrono_literals;
  const Clock::time_point now = Clock::now();
  const Stage stage = Suspender::of_this_process().whereabouts().stage;
  const bool is_away = stage >= Stage::parked;
  const bool is_back = std::exchange(was_away_, is_away) && !is_away;
  if (is_back) running_since_ = now;
  if (gate_was_used() || is_back) {
    last_activity_ = now;
    idle_since_.reset();
  }
  if (obstacle_end_ && now > *obstacle_end_) {
    obstacle_end_.reset();
    obstacle_.clear();
  }
  if (!move_ && (is_away || (!is_wanting() && now - last_dealing_ > 500ms))) {
    unspent_grants_.clear();
    in_hand_.clear();
  }
  if (is_away && want_.resumes == 0) want_ = {};  // A command has suspended it meanwhile.
  changed_.notify_all();
}

TenantReport Tenant::report() {
  const Suspender::Whereabouts where = Suspender::of_this_process().whereabouts();
  const bool is_away = where.stage >= Stage::parked;
  TenantReport now{
      .id = id_,
      .tree = settings_.tree,
      .name = settings_.name.substr(0, kNameLimit),
      .idle_limit_ms = settings_.idle_ms,
      .keeps_context = settings_.keep_context,
      .has_lost_a_keeper = wire_flag(has_lost_a_keeper_),
      .obstacle = obstacle_.substr(0, 1024),
      .phase = move_.value_or(is_away ? Phase::away : Phase::running),
      .is_detained = wire_flag(is_away && !where.is_asleep),
      .is_commanded = wire_flag(is_commanded_),
      .idle_ms =
          idle_since_ && where.stage == Stage::running ? milliseconds_from(*idle_since_) : kNever,
      .running_ms = milliseconds_from(running_since_),
      .storages = leased_storages(),
      .promised = unspent_grants_,
      .grants_seen = grants_seen_,
      .evictions_seen = evictions_seen_ - (is_evicted_ && !move_ && evictions_seen_ > 0 ? 1 : 0),
      .roll_calls_seen = roll_calls_seen_,
      .want = want_};
  for (const auto& [thread, bytes] : in_hand_) add_to(now.promised, bytes);
  const bool is_checkpointed = where.stage == Stage::checkpointed;
  for (const auto& [gpu, held] : held_bytes()) {
    const auto present = static_cast<std::int64_t>(held.own - std::min(held.own, held.evacuated));
    now.own[gpu->uuid()] = is_checkpointed ? 0 : present;
    now.absent[gpu->uuid()] = static_cast<std::int64_t>(held.own) - now.own[gpu->uuid()];
    now.shared[gpu->uuid()] = is_away ? 0 : static_cast<std::int64_t>(held.shared);
  }
  add_to(is_checkpointed ? now.absent : now.context, context_);
  (where.is_on_disk ? now.disk_bytes : now.host_bytes) =
      static_cast<std::int64_t>(where.stored_bytes);
  if (is_checkpointed) now.host_bytes += total_of(context_);
  return now;
}

void Tenant::stay_connected() noexcept {
  for (;;) {
    try {
      KeeperConnection keeper(directory_, StartKeeper::always);
      converse(keeper);
    } catch (const std::exception& error) {
      log(text("this process does without the keeper for a while: {}", error.what()));
      do_without_keeper(Clock::now() + std::chrono::seconds(5));
    }
    const std::scoped_lock lock(mutex_);
    has_lost_a_keeper_ = true;
    grants_seen_ = 0;
    evictions_seen_ = 0;
    roll_calls_seen_ = 0;
  }
}

/// Returns when the keeper has gone. While a want is open, a keeper that runs says something every
/// second. One that does not is stopped, so wants are granted without it until it speaks again.
void Tenant::converse(KeeperConnection& keeper) {
  Silence silence;
  for (std::string told;; await_news(keeper.socket().get())) {
    for (pollfd ready{keeper.socket().get(), POLLIN, 0}; poll(&ready, 1, 0) > 0;) {
      const auto reply = keeper.next_message({});
      if (!reply) return;
      silence = {};
      obey(reply->message);
    }
    Lock lock(mutex_);
    const bool was_too_long = silence.is_too_long();
    silence.count(is_wanting());
    if (silence.is_too_long() && is_wanting()) receive({want_.serial, want_.bytes});
    observe();
    const TenantReport now = report();
    lock.unlock();
    if (silence.is_too_long()) {
      if (!was_too_long) announce_stopped_keeper(keeper);
      continue;
    }
    if (std::string gist = gist_of(now); gist != told) {
      if (!keeper.post(now, {})) return;
      told = std::move(gist);
    }
    lock.lock();
    if (!std::exchange(has_reported_, true)) changed_.notify_all();
  }
}

void Tenant::await_news(int socket) {
  std::array<pollfd, 2> watched{{{socket, POLLIN, 0}, {report_due_.get(), POLLIN, 0}}};
  Lock lock(mutex_);
  const int while_running_ms = settings_.idle_ms != kNever ? 25 : 100;
  const int pause_ms = was_away_ && !move_ ? 1000 : while_running_ms;
  lock.unlock();
  poll(watched.data(), watched.size(), pause_ms);
  eventfd_t count = 0;
  eventfd_read(report_due_.get(), &count);
}

void Tenant::obey(const Message& message) {
  const std::scoped_lock lock(mutex_);
  if (const auto* grant = std::get_if<Grant>(&message)) {
    ++grants_seen_;
    receive(*grant);
  } else if (const auto* refusal = std::get_if<Refusal>(&message)) {
    refusal_ = *refusal;
    if (want_.serial == refusal->serial) want_ = {};
  } else if (std::holds_alternative<Eviction>(message)) {
    ++evictions_seen_;
    is_evicted_ = settings_.idle_ms != kNever;
  } else if (std::holds_alternative<Summons>(message)) {
    is_summoned_ = true;
  } else if (std::holds_alternative<RollCall>(message)) {
    answer_roll_call();
  }
  changed_.notify_all();
}

void Tenant::receive(const Grant& grant) {
  if (grant.serial != want_.serial) return;
  add_to(unspent_grants_, grant.bytes);
  last_dealing_ = last_activity_ = Clock::now();
  idle_since_.reset();
  if (want_.resumes != 0) move_ = Phase::returning;
  add_to(want_.bytes, grant.bytes, -1);
  for (const auto& [uuid, lack] : want_.bytes) spare_[uuid] = std::max<std::int64_t>(0, -lack);
  std::erase_if(want_.bytes, [](const auto& on) { return on.second <= 0; });
  want_.first.clear();
  want_.margin.clear();
  want_.is_stalled = 0;
  if (want_.bytes.empty()) want_ = {};
}

void Tenant::answer_roll_call() {
  for (const auto& [uuid, bytes] : std::exchange(spare_, {})) spend(uuid, bytes);
  ++roll_calls_seen_;
}

void Tenant::do_without_keeper(Clock::time_point until) {
  for (; Clock::now() < until; await_news(-1)) {
    const std::scoped_lock lock(mutex_);
    has_reported_ = true;
    if (is_wanting()) receive({want_.serial, want_.bytes});
    observe();
  }
}

}  // namespace vramp::detail
