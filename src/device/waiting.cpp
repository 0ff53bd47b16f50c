#include "device/waiting.hpp"

#include <algorithm>
#include <future>
#include <thread>

#include "base/text.hpp"
#include "base/thread.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

bool drain_until(Device& device, const Deadline& deadline) {
  if (!deadline.next_check()) return device.backend().drain();
  // There is nothing to poll, so a thread waits, and is left behind if the deadline comes first.
  const auto drained = std::make_shared<std::promise<bool>>();
  auto outcome = drained->get_future();
  start_thread("vramp-drain", [&backend = device.backend(), drained] {
    drained->set_value(backend.drain());
  }).detach();
  while (outcome.wait_for(deadline.next_check().value_or(Deadline::Clock::duration::zero())) !=
         std::future_status::ready) {
    deadline.check(text("the work queued on {}", device.name()));
  }
  return outcome.get();
}

}  // namespace

void poll_until(const std::function<bool()>& done, std::string_view subject,
                const Deadline& deadline) {
  using std::chrono::microseconds;
  for (microseconds pause(10); !done(); pause = std::min(2 * pause, microseconds(1000))) {
    deadline.check(subject);
    std::this_thread::sleep_for(pause);
  }
}

void await(const Device& device, Awaitable& work, const Deadline& deadline) {
  require_own(device);
  if (deadline.next_check()) {
    poll_until([&] { return work.done(); }, device.name(), deadline);
  } else {
    work.synchronize();
  }
}

void await_device(Device& device, const Deadline& deadline) {
  require_own(device);
  if (drain_until(device, deadline)) return;
  throw Error(Errc::device_failure, device.name(),
              text("cannot wait for the work queued on {}", device.name()),
              "A CUDA graph is being captured, or an earlier kernel has failed.");
}

}  // namespace vramp::detail
