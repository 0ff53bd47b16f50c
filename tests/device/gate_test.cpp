#include "device/gate.hpp"

#include <thread>

#include "support/support.hpp"

namespace vramp::test {
namespace {

std::string what_keeps_the_gate_open() {
  close_gate();
  std::string message = message_of(Errc::timed_out, [] { await_empty_gate(Deadline::after({})); });
  open_gate();
  return message;
}

}  // namespace

TEST(Gates, StayOpenForAPassATicketOrACapture) {
  {
    const GatePass outer;
    {
      const GatePass inner;
    }
    EXPECT_THAT(what_keeps_the_gate_open(), HasSubstr("a CUDA call"));
  }
  auto ticket = take_gate_ticket();
  EXPECT_THAT(what_keeps_the_gate_open(), HasSubstr("a transfer"));
  std::thread([&] { ticket = nullptr; }).join();
  set_open_captures(1);
  EXPECT_THAT(what_keeps_the_gate_open(), HasSubstr("a graph capture"));
  set_open_captures(0);
  close_gate();
  await_empty_gate(Deadline::after({}));
  std::thread([] {
    turn_this_thread_away();
    EXPECT_FALSE(GatePass().granted());
  }).join();
  open_gate();
}

TEST(Gates, LetNoThreadInWhileClosed) {
  std::atomic<bool> is_closed{false};
  std::atomic<int> passes{0};
  std::atomic<int> trespasses{0};
  std::vector<std::jthread> threads;
  while (threads.size() < 3) {
    threads.emplace_back([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); std::this_thread::yield()) {
        const GatePass pass;
        trespasses += is_closed ? 1 : 0;
        ++passes;
      }
    });
  }
  for (int round = 0; round < 100; ++round) {
    close_gate();
    await_empty_gate({});
    is_closed = true;
    const int before = passes;
    std::this_thread::yield();
    is_closed = false;
    open_gate();
    while (passes == before) std::this_thread::yield();
  }
  EXPECT_EQ(trespasses, 0);
}

}  // namespace vramp::test
