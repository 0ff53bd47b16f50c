#include "transfer/lane.hpp"

#include "base/thread.hpp"

namespace vramp::detail {

Lane::~Lane() {
  queue_.close();
  for (std::thread& thread : threads_) thread.join();
}

void Lane::add_thread(const char* name, std::function<void()> serve) {
  threads_.reserve(threads_.size() + 1);
  threads_.push_back(start_thread(name, std::move(serve)));
}

void serve_in_turn(FairQueue& queue, std::span<Slot> slots, const TaskStep& step) {
  for (std::size_t turn = 0;; turn = (turn + 1) % slots.size()) {
    slots[turn].finish();
    auto task = queue.try_pop();
    if (!task) {
      for (Slot& slot : slots) slot.finish();
      task = queue.pop();
      if (!task) return;
      turn = 0;  // Small transfers then never need the other slots' memory.
    }
    if (auto failure = failure_of([&] { step(*task, slots[turn]); }))
      task->fail(std::move(failure));
  }
}

std::vector<Slot> make_slots(StreamPool& streams, std::size_t first_index, std::size_t count,
                             std::size_t bytes) {
  std::vector<Slot> slots;
  slots.reserve(count);
  for (std::size_t i = 0; i < count; ++i) slots.emplace_back(streams, first_index + i, bytes);
  return slots;
}

}  // namespace vramp::detail
