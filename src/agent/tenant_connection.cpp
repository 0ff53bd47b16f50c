// The Tenant's thread, which watches the process and talks to the keeper.

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <array>
#include <cstdio>
#include <utility>

#include "agent/suspender.hpp"
#include "agent/tenant.hpp"
#include "base/log.hpp"
#include "base/stopwatch.hpp"
#include "base/text.hpp"
#include "device/gate.hpp"
#include "program/program.hpp"
#include "program/share_suspension.hpp"
#include "protocol/lease.hpp"

namespace vramp::detail {
namespace {

/// So many still fit in a packet.
constexpr std::size_t kMostShareTies = 512;

/// The timers are left out, so that the mere passing of time does not cause a report.
std::string encode_without_timers(TenantReport report) {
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
  const Stage stage = Suspender::of_this_process().summary().state.stage;
  const bool is_back = std::exchange(was_away_, is_away(stage)) && !is_away(stage);
  if (is_back) running_since_ = now;
  if (gate_was_used() || is_back) {
    last_activity_ = now;
    idle_since_.reset();
  }
  if (obstacle_end_ && now > *obstacle_end_) {
    obstacle_end_.reset();
    obstacle_.clear();
  }
  account_.observe(is_away(stage));
  changed_.notify_all();
}

TenantReport Tenant::report() {
  const Suspender::Summary summary = Suspender::of_this_process().summary();
  const MemberState where = summary.state;
  Account::Statement statement = account_.statement();
  const bool is_parked = where.stage >= Stage::parked;
  const bool takes_orders = !is_commanded_ && Clock::now() >= next_order_;
  std::int64_t idle_ms = kNever;
  if (where.stage == Stage::running && idle_since_) idle_ms = time_since(*idle_since_).count();
  if (where.stage == Stage::partly_parked && takes_orders)
    idle_ms = time_since(last_activity_).count();
  TenantReport now{.id = id_,
                   .tree = settings_.tree,
                   .name = settings_.name.substr(0, kNameLimit),
                   .idle_limit_ms = settings_.idle_ms,
                   .keeps_context = settings_.keep_context,
                   .has_lost_a_keeper = has_lost_a_keeper_,
                   .obstacle = obstacle_.substr(0, 1024),
                   .phase = statement.phase,
                   .awaits_command = is_parked && where.wake == WakeRule::on_command,
                   .is_commanded = is_commanded_,
                   .can_park_part = !is_parked,
                   .idle_ms = idle_ms,
                   .running_ms = time_since(running_since_).count(),
                   .storages = leased_storages(),
                   .promised = std::move(statement.promised),
                   .prefilled = std::move(statement.prefilled),
                   .grants_seen = grants_seen_,
                   .last_order = last_order_,
                   .report_requests_seen = report_requests_seen_,
                   .want = std::move(statement.want),
                   .priority = settings_.priority,
                   .slice_ms = settings_.slice_ms,
                   .swap_ms = std::chrono::duration_cast<std::chrono::milliseconds>(leaving_time_ +
                                                                                    returning_time_)
                                  .count(),
                   .is_preemptible = takes_orders && !gate_has_captures(),
                   .rotates_alone = settings_.each,
                   .drain_ms = settings_.timeout_ms,
                   .share_ties = share_ties()};
  now.share_ties.resize(std::min(now.share_ties.size(), kMostShareTies));
  const bool is_checkpointed = where.stage == Stage::checkpointed;
  // Shares stay with a context that is kept, so the keeper then counts them as part of that.
  const bool keeps_shares = settings_.keep_context && !is_checkpointed;
  for (const auto& [gpu, held] : keeps_shares ? unshared_bytes() : held_bytes()) {
    const auto present = static_cast<std::int64_t>(held.own - std::min(held.own, held.evacuated));
    now.own[gpu->uuid()] = is_checkpointed ? 0 : present;
    now.absent[gpu->uuid()] = static_cast<std::int64_t>(held.own) - now.own[gpu->uuid()];
    now.handed[gpu->uuid()] = static_cast<std::int64_t>(held.handed);
    now.shared[gpu->uuid()] = is_parked ? 0 : static_cast<std::int64_t>(held.shared);
  }
  const GpuBytes context = without_margin(summary.restore_needs);
  add_to(is_checkpointed ? now.absent : now.context, context);
  if (is_checkpointed) now.absent_context = context;
  now.savings = summary.savings;
  now.savings.why_copied.resize(std::min<std::size_t>(now.savings.why_copied.size(), 1024));
  now.disk_bytes = static_cast<std::int64_t>(summary.disk_bytes);
  now.host_bytes =
      static_cast<std::int64_t>(summary.host_bytes) + (is_checkpointed ? total_of(context) : 0);
  for (const auto& [gpu, shares] : bytes_of_shares())
    now.host_bytes += static_cast<std::int64_t>(shares.evacuated);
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
    const MutexLock lock(mutex_);
    has_lost_a_keeper_ = true;
    grants_seen_ = 0;
    report_requests_seen_ = 0;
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
    MutexLock lock(mutex_);
    const bool was_too_long = silence.is_too_long();
    silence.count(account_.statement().want.serial != 0);
    is_keeper_stopped_ = silence.is_too_long();
    if (is_keeper_stopped_) grant_without_keeper();
    observe();
    const TenantReport now = report();
    lock.unlock();
    if (silence.is_too_long()) {
      if (!was_too_long) announce_stopped_keeper(keeper);
      continue;
    }
    if (std::string current = encode_without_timers(now); current != told) {
      if (!keeper.post(now, {})) return;
      told = std::move(current);
    }
    lock.lock();
    if (!std::exchange(has_reported_, true)) changed_.notify_all();
  }
}

void Tenant::await_news(int socket) {
  std::array<pollfd, 2> watched{{{socket, POLLIN, 0}, {account_.event().get(), POLLIN, 0}}};
  const int while_running_ms = settings_.idle_ms != kNever ? 25 : 100;
  const int pause_ms = account_.statement().phase == Phase::away ? 1000 : while_running_ms;
  poll(watched.data(), watched.size(), pause_ms);
  eventfd_t count = 0;
  eventfd_read(account_.event().get(), &count);
}

void Tenant::obey(const Message& message) {
  const MutexLock lock(mutex_);
  if (const auto* grant = std::get_if<Grant>(&message)) {
    ++grants_seen_;
    receive(*grant);
  } else if (const auto* refusal = std::get_if<Refusal>(&message)) {
    account_.receive(*refusal);
  } else if (const auto* order = std::get_if<Eviction>(&message)) {
    orders_.push_back(*order);
  } else if (std::holds_alternative<WakeRequest>(message)) {
    is_asked_to_wake_ = true;
  } else if (std::holds_alternative<ReportRequest>(message)) {
    account_.return_spare();
    ++report_requests_seen_;
  }
  changed_.notify_all();
}

void Tenant::receive(const Grant& grant) {
  if (!account_.receive(grant)) return;
  last_activity_ = Clock::now();
  idle_since_.reset();
}

void Tenant::grant_without_keeper() {
  const Want want = account_.statement().want;
  receive({want.serial, want.bytes});
}

void Tenant::do_without_keeper(Clock::time_point until) {
  for (; Clock::now() < until; await_news(-1)) {
    const MutexLock lock(mutex_);
    has_reported_ = true;
    grant_without_keeper();
    observe();
  }
}

}  // namespace vramp::detail
