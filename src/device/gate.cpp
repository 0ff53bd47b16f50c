#include "device/gate.hpp"

#include <array>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/lifetime.hpp"

namespace vramp::detail {
namespace {

constexpr unsigned kTallies = 64;

/// Threads count themselves on different cache lines.
struct alignas(64) Tally {
  std::atomic<std::size_t> inside{0};
};

struct Gate {
  std::array<Tally, kTallies> tallies;
  std::atomic<bool> closed{false};

  // While `closed`, threads enter only under this mutex.
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t captures = 0;
};

struct Visitor {
  unsigned passes = 0;
  unsigned tally = kTallies;  // None yet.
  bool turned_away = false;
};

thread_local Visitor this_visitor;

std::atomic<std::size_t>& tally_of(Visitor& visitor, Gate& gate) {
  static std::atomic<unsigned> visitors{0};
  if (visitor.tally == kTallies) visitor.tally = visitors++ % kTallies;
  return gate.tallies[visitor.tally].inside;
}

bool enter_gate(Visitor& visitor) {
  Gate& gate = process_local<Gate>();
  std::atomic<std::size_t>& inside = tally_of(visitor, gate);
  ++inside;  // Before the test: either this thread sees the flag, or the closer sees the count.
  if (!gate.closed) return true;
  --inside;
  std::unique_lock lock(gate.mutex);
  while (gate.closed && gate.captures == 0) {
    if (visitor.turned_away) return false;
    gate.changed.wait(lock);
  }
  ++inside;
  return true;
}

/// Null once nothing keeps the gate from closing.
const char* what_is_inside(Gate& gate) {
  const std::scoped_lock lock(gate.mutex);
  if (gate.captures > 0) return "a graph capture to end";
  for (const Tally& tally : gate.tallies) {
    if (tally.inside > 0) return "a CUDA call to return";
  }
  return nullptr;
}

}  // namespace

GatePass::GatePass() : granted_(this_visitor.passes > 0 || enter_gate(this_visitor)) {
  if (granted_) ++this_visitor.passes;
}

GatePass::~GatePass() {
  Visitor& visitor = this_visitor;
  if (granted_ && --visitor.passes == 0) --tally_of(visitor, process_local<Gate>());
}

std::shared_ptr<void> take_gate_ticket() {
  const GatePass pass;
  std::atomic<std::size_t>& inside = tally_of(this_visitor, process_local<Gate>());
  ++inside;
  return {&inside, [](std::atomic<std::size_t>* tally) { --*tally; }};
}

void exempt_this_thread() noexcept { ++this_visitor.passes; }
void turn_this_thread_away() noexcept { this_visitor.turned_away = true; }

void close_gate(const Deadline& deadline) {
  Gate& gate = process_local<Gate>();
  gate.closed = true;
  try {
    while (const char* awaited = what_is_inside(gate)) {
      deadline.check(awaited);
      std::this_thread::sleep_for(std::chrono::microseconds(100));
    }
  } catch (...) {
    open_gate();
    throw;
  }
}

void open_gate() noexcept {
  Gate& gate = process_local<Gate>();
  const std::scoped_lock lock(gate.mutex);
  gate.closed = false;
  gate.changed.notify_all();
}

void set_open_captures(std::size_t count) {
  Gate& gate = process_local<Gate>();
  const std::scoped_lock lock(gate.mutex);
  gate.captures = count;
  gate.changed.notify_all();
}

}  // namespace vramp::detail
