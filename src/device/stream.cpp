#include "vramp/stream.hpp"

#include <algorithm>
#include <thread>

#include "base/text.hpp"
#include "device/backend.hpp"
#include "vramp/error.hpp"

namespace vramp {
namespace {

void await(const Device& device, detail::Awaitable& work, const Deadline& deadline) {
  detail::require_own(device);
  if (!deadline.next_check()) {
    work.synchronize();
    return;
  }
  // The driver has no timed wait.
  using std::chrono::microseconds;
  for (microseconds pause(10); !work.done(); pause = std::min(2 * pause, microseconds(1000))) {
    deadline.check(device.name());
    std::this_thread::sleep_for(pause);
  }
}

}  // namespace

Event::Event(Device& device) : device_(&device) {
  detail::require_own(device);
  event_ = device.backend().create_event();
}

Event::Event(Event&& other) noexcept = default;
Event& Event::operator=(Event&& other) noexcept = default;
Event::~Event() = default;

bool Event::done() const {
  detail::require_own(*device_);
  return event_->done();
}

void Event::synchronize(const Deadline& deadline) const { await(*device_, *event_, deadline); }
void* Event::native_handle() const noexcept { return event_->native_handle(); }

Stream::Stream(Device& device) : device_(&device) {
  detail::require_own(device);
  stream_ = device.backend().create_stream();
}

Stream::Stream(Stream&& other) noexcept = default;
Stream& Stream::operator=(Stream&& other) noexcept = default;
Stream::~Stream() = default;

detail::BackendStream& Stream::checked() const {
  detail::require_own(*device_);
  return *stream_;
}

detail::BackendEvent& Stream::checked(const Event& event) const {
  if (event.device_ != device_) {
    throw Error(Errc::invalid_argument, device_->name(),
                detail::text("a stream of {} cannot use an event of {}", device_->name(),
                             event.device_->name()));
  }
  return *event.event_;
}

void Stream::upload(void* device_target, std::span<const std::byte> source) {
  if (source.empty()) return;
  checked().copy(detail::CopyKind::upload, device_target, source.data(), source.size());
}

void Stream::download(std::span<std::byte> target, const void* device_source) {
  if (target.empty()) return;
  checked().copy(detail::CopyKind::download, target.data(), device_source, target.size());
}

void Stream::copy(void* device_target, const void* device_source, std::size_t bytes) {
  if (bytes > 0) checked().copy(detail::CopyKind::on_device, device_target, device_source, bytes);
}

void Stream::fill(void* device_target, std::byte value, std::size_t bytes) {
  if (bytes > 0) checked().fill(device_target, value, bytes);
}

void Stream::record(Event& event) { checked().record(checked(event)); }
void Stream::wait(const Event& event) { checked().wait(checked(event)); }
bool Stream::done() const { return checked().done(); }
void Stream::synchronize(const Deadline& deadline) const { await(*device_, *stream_, deadline); }
void* Stream::native_handle() const noexcept { return stream_->native_handle(); }

}  // namespace vramp
