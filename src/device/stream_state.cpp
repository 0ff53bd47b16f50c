#include "device/stream_state.hpp"

namespace vramp::detail {

StreamState::StreamState(Device& owner) : device(owner) {
  require_own(device);
  backend = device.backend().create_stream();
}

StreamState::~StreamState() {
  if (tenant == nullptr || device.backend().fork_guard().inherited()) return;
  const std::unique_ptr<StreamTenant> leaving(tenant);
  leaving->evict();
}

void StreamState::expose() noexcept {
  if (device.kind() == DeviceKind::host || device.backend().fork_guard().inherited()) return;
  exposed = true;
  if (StreamTenant* present = tenant) present->evict();
}

}  // namespace vramp::detail
