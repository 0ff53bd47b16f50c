#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>

#include "vramp/deadline.hpp"

// The process's one gate before the GPU driver. vramp's own calls go through it, and under
// `vramp run` the program's do too. It is never closed while a graph is being captured, since the
// capture may need any thread to go on. Thread-safe.

namespace vramp::detail {

/// A thread's place at the gate. It enters by counting a pass and then testing `closed`, with plain
/// instructions; the closer pays for the fence. The stubs do the same in assembly.
struct alignas(64) Seat {
  std::atomic<std::uint32_t> passes{0};
  std::atomic<bool> closed{false};
  std::atomic<bool> taken{false};
  std::atomic<bool> used{false};  ///< By more than a query, since gate_was_used().
};

/// What a thread's outermost pass counts for.
enum class PassKind : std::uint32_t { work = 1, query = 1U << 16U };

/// Waits while the gate is closed, then keeps it from closing. A thread's passes nest.
class GatePass {
 public:
  explicit GatePass(PassKind kind = PassKind::work);
  GatePass(const GatePass&) = delete;
  GatePass& operator=(const GatePass&) = delete;
  ~GatePass();

  /// False on a thread that turn_this_thread_away() keeps from waiting. It must not call the
  /// driver. Likewise for a query, after answer_queries_at_gate().
  [[nodiscard]] bool granted() const noexcept { return granted_; }

 private:
  Seat* seat_ = nullptr;
  std::uint32_t outer_ = 0;
  bool granted_ = true;
};

/// Gives up this thread's pass until destruction, if it has exactly one. A query may not get it
/// back, and must not call the driver afterwards.
class StepOutside {
 public:
  StepOutside() noexcept;
  StepOutside(const StepOutside&) = delete;
  StepOutside& operator=(const StepOutside&) = delete;
  ~StepOutside();

  [[nodiscard]] bool is_outside() const noexcept { return seat_ != nullptr; }

 private:
  Seat* seat_ = nullptr;
  PassKind kind_ = PassKind::work;
};

/// Keeps this thread's seat in `copy`, a variable of the thread's, for as long as it has one.
void copy_seat_to(Seat*& copy) noexcept;

/// As a pass, for work that other threads finish. Any thread may drop it.
std::shared_ptr<void> take_gate_ticket();

/// For the rest of its life this new thread passes unseen: it is the agent's, or works under a
/// ticket.
void exempt_this_thread() noexcept;

/// For a thread that is ending the process: a closed gate then refuses it at once.
void turn_this_thread_away() noexcept;

/// Whether the program's own calls pass the gate, as they do under `vramp run`. A fork keeps it.
bool gate_covers_program() noexcept;
void note_gate_covers_program() noexcept;

/// Lets no more threads in. It does not wait for those that are inside.
void close_gate();

/// Returns when no pass, ticket or capture is left behind the closed gate.
void await_empty_gate(const Deadline& deadline);
void open_gate() noexcept;

/// Lets each thread that waits at the closed gate make one call.
void admit_waiting_calls();

/// Until it opens, queries do not wait at the closed gate.
void answer_queries_at_gate();

/// Whether there has been more than queries since the last call, or is now.
bool gate_was_used();
bool gate_has_captures();

/// Whether a thread waits for the gate to open, with more than a query.
bool gate_has_waiters();

/// From now on, each such thread signals this eventfd as it begins to wait.
void signal_waiters_to(int event_descriptor) noexcept;

/// Call with a pass.
void set_open_captures(std::size_t count);

}  // namespace vramp::detail
