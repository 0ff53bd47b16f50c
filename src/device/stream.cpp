#include "vramp/stream.hpp"

#include "base/text.hpp"
#include "device/stream_state.hpp"
#include "device/waiting.hpp"
#include "vramp/error.hpp"

namespace vramp {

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

void Event::synchronize(const Deadline& deadline) const {
  detail::await(*device_, *event_, deadline);
}

void* Event::native_handle() const noexcept {
  event_->exposed = true;
  return event_->native_handle();
}

Stream::Stream(Device& device) : state_(std::make_unique<detail::StreamState>(device)) {}
Stream::Stream(Stream&& other) noexcept = default;
Stream& Stream::operator=(Stream&& other) noexcept = default;
Stream::~Stream() = default;

detail::BackendStream& Stream::checked() const {
  detail::require_own(state_->device);
  return *state_->backend;
}

detail::BackendEvent& Stream::checked(const Event& event) const {
  const Device& device = state_->device;
  if (event.device_ != &device) {
    throw Error(Errc::invalid_argument, device.name(),
                detail::text("a stream of {} cannot use an event of {}", device.name(),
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

void Stream::wait(const Event& event) {
  // Waiting for an event that was recorded in a capture joins that capture.
  if (checked(event).exposed) state_->expose();
  checked().wait(checked(event));
}

bool Stream::done() const { return checked().done(); }
void Stream::synchronize(const Deadline& deadline) const {
  detail::await(state_->device, *state_->backend, deadline);
}
void* Stream::native_handle(HandleUse use) const noexcept {
  return StreamView(*this).native_handle(use);
}

StreamView StreamView::native(void* handle) noexcept {
  StreamView view;
  view.target_ = handle;
  view.kind_ = Kind::native;
  return view;
}

void* StreamView::native_handle(HandleUse use) const noexcept {
  detail::StreamState* own = state();
  if (own == nullptr) return target_;
  if (use == HandleUse::any) own->expose();
  return own->backend->native_handle();
}

}  // namespace vramp
