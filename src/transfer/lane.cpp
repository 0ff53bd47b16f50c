#include "transfer/lane.hpp"

#include "base/thread.hpp"
#include "device/gate.hpp"

namespace vramp::detail {

Lane::~Lane() {
  queue_.close();
  for (std::thread& thread : threads_) thread.join();
}

void Lane::add_thread(const char* name, std::function<void()> serve) {
  threads_.reserve(threads_.size() + 1);
  threads_.push_back(start_thread(name, [serve = std::move(serve)] {
    exempt_this_thread();  // Each job has a ticket.
    serve();
  }));
}

void Lane::add_worker(const char* name, std::function<void(const Task&)> perform) {
  add_thread(name, [this, perform = std::move(perform)] {
    while (const auto task = queue_.pop()) {
      if (auto failure = failure_of([&] { perform(*task); })) task->fail(std::move(failure));
    }
  });
}

}  // namespace vramp::detail
