#include "device/gate.hpp"

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <thread>

#include "base/lifetime.hpp"
#include "base/mutex.hpp"

namespace vramp::detail {
namespace {

struct Gate {
  std::atomic<std::size_t> tickets{0};
  std::atomic<int> waiter_event{-1};

  // While `closed`, threads enter only under this mutex.
  Mutex mutex;
  std::condition_variable changed;
  bool closed GUARDED_BY(mutex) = false;
  bool answers_queries GUARDED_BY(mutex) = false;
  std::size_t waiters GUARDED_BY(mutex) = 0;
  std::size_t sleepers GUARDED_BY(mutex) = 0;  // The waiters, and those with a mere query.
  std::size_t admitted GUARDED_BY(mutex) = 0;  // Sleepers that may enter, and have not yet.
  std::uint64_t admissions GUARDED_BY(mutex) = 0;
  std::size_t captures GUARDED_BY(mutex) = 0;
  std::deque<Seat> seats GUARDED_BY(mutex);

  void set_closed(bool value) {
    const MutexLock lock(mutex);
    closed = value;
    answers_queries = false;
    for (Seat& seat : seats) seat.closed = value;
    changed.notify_all();
  }
};

struct Visitor {
  Seat* seat = nullptr;
  Seat** copy = nullptr;
  bool exempt = false;
  bool turned_away = false;
};

thread_local Visitor this_visitor;
std::atomic<bool> covers_program{false};

// Unlike a destructor of the thread's, a key's runs again if the thread comes back meanwhile.
pthread_key_t at_thread_exit;

void forget_seat() {
  this_visitor.seat = nullptr;
  if (this_visitor.copy != nullptr) *this_visitor.copy = nullptr;
}

[[gnu::constructor]] void vacate_seats_at_thread_exit_and_fork() {
  pthread_key_create(&at_thread_exit, [](void* seat) {
    forget_seat();
    static_cast<Seat*>(seat)->passes = 0;  // It may have been cancelled in the driver.
    static_cast<Seat*>(seat)->taken = false;
  });
  pthread_atfork(nullptr, nullptr, forget_seat);
}

Seat* take_seat() {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  const auto vacant = std::find_if(gate.seats.begin(), gate.seats.end(),
                                   [](const Seat& seat) { return !seat.taken; });
  Seat& seat = vacant != gate.seats.end() ? *vacant : gate.seats.emplace_back();
  seat.taken = true;
  seat.closed = gate.closed;
  pthread_setspecific(at_thread_exit, &seat);
  return &seat;
}

bool wait_at_gate(Seat& seat, PassKind kind) {
  Gate& gate = process_local<Gate>();
  seat.passes = 0;
  MutexLock lock(gate.mutex);
  const std::size_t as_waiter = kind == PassKind::work ? 1 : 0;
  while (gate.closed && gate.captures == 0) {
    if (this_visitor.turned_away || (kind == PassKind::query && gate.answers_queries)) return false;
    gate.waiters += as_waiter;
    if (const int event = gate.waiter_event; event >= 0 && as_waiter > 0) eventfd_write(event, 1);
    const std::uint64_t admissions = gate.admissions;
    ++gate.sleepers;
    gate.changed.wait(lock);
    --gate.sleepers;
    gate.waiters -= as_waiter;
    if (gate.admissions == admissions) continue;
    --gate.admitted;
    break;
  }
  seat.passes = static_cast<std::uint32_t>(kind);
  return true;
}

/// After it, each thread has either seen that its seat is closed, or shown its pass.
void fence_every_thread() {
  if (syscall(SYS_membarrier, MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED, 0, 0) == 0 &&
      syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0)
    return;
  // Some sandboxes forbid that. No processor holds a store back for anything like this long.
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
}

/// Null once nothing keeps the gate from closing.
const char* what_is_inside(Gate& gate) {
  const MutexLock lock(gate.mutex);
  if (gate.captures > 0) return "a graph capture to end";
  if (gate.admitted > 0) return "a CUDA call to return";
  for (const Seat& seat : gate.seats) {
    if (seat.passes > 0) return "a CUDA call to return";
  }
  return gate.tickets > 0 ? "a transfer to end" : nullptr;  // Last: a pass may become a ticket.
}

}  // namespace

GatePass::GatePass(PassKind kind) {
  Visitor& visitor = this_visitor;
  if (visitor.exempt) return;
  if (visitor.seat == nullptr) visitor.seat = take_seat();
  Seat& seat = *visitor.seat;
  outer_ = seat.passes.load(std::memory_order_relaxed);
  seat.passes.store(outer_ > 0 ? outer_ + 1 : static_cast<std::uint32_t>(kind),
                    std::memory_order_relaxed);
  if (outer_ == 0 && kind == PassKind::work) seat.used.store(true, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  granted_ = outer_ > 0 || !seat.closed.load(std::memory_order_acquire) || wait_at_gate(seat, kind);
  if (granted_) seat_ = &seat;
}

#pragma GCC diagnostic push
#ifndef __clang__  // GCC 12 believes that an empty optional calls it.
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
GatePass::~GatePass() {
  if (seat_ != nullptr) seat_->passes.store(outer_, std::memory_order_release);
}
#pragma GCC diagnostic pop

StepOutside::StepOutside() noexcept {
  if (this_visitor.exempt || this_visitor.seat == nullptr) return;
  kind_ = static_cast<PassKind>(this_visitor.seat->passes.load());
  if (kind_ != PassKind::work && kind_ != PassKind::query) return;
  seat_ = this_visitor.seat;
  seat_->passes = 0;
}

StepOutside::~StepOutside() {
  if (seat_ == nullptr) return;
  seat_->passes = static_cast<std::uint32_t>(kind_);
  if (seat_->closed) wait_at_gate(*seat_, kind_);  // If turned away, its calls will be too.
}

void copy_seat_to(Seat*& copy) noexcept {
  copy = this_visitor.seat;
  this_visitor.copy = &copy;
}

std::shared_ptr<void> take_gate_ticket() {
  const GatePass pass;
  std::atomic<std::size_t>& tickets = process_local<Gate>().tickets;
  ++tickets;
  return {&tickets, [](std::atomic<std::size_t>* count) { --*count; }};
}

void exempt_this_thread() noexcept { this_visitor.exempt = true; }
void turn_this_thread_away() noexcept { this_visitor.turned_away = true; }

bool gate_covers_program() noexcept { return covers_program; }
void note_gate_covers_program() noexcept { covers_program = true; }

void close_gate() {
  process_local<Gate>().set_closed(true);
  fence_every_thread();
}

void await_empty_gate(const Deadline& deadline) {
  while (const char* awaited = what_is_inside(process_local<Gate>())) {
    deadline.check(awaited);
    std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
}

void open_gate() noexcept { process_local<Gate>().set_closed(false); }

void admit_waiting_calls() {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  gate.admitted = gate.sleepers;
  ++gate.admissions;
  gate.changed.notify_all();
}

void answer_queries_at_gate() {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  gate.answers_queries = gate.closed;
  gate.changed.notify_all();
}

bool gate_was_used() {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  bool used = gate.captures > 0 || gate.tickets > 0;
  for (Seat& seat : gate.seats) {
    const std::uint32_t passes = seat.passes;
    if ((seat.used && seat.used.exchange(false)) ||
        (passes > 0 && passes < static_cast<std::uint32_t>(PassKind::query)))
      used = true;
  }
  return used;
}

bool gate_has_captures() {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  return gate.captures > 0;
}

bool gate_has_waiters() {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  return gate.waiters > 0;
}

void signal_waiters_to(int event_descriptor) noexcept {
  process_local<Gate>().waiter_event = event_descriptor;
}

void set_open_captures(std::size_t count) {
  Gate& gate = process_local<Gate>();
  const MutexLock lock(gate.mutex);
  gate.captures = count;
  gate.changed.notify_all();
}

}  // namespace vramp::detail
