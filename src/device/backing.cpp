#include "device/backing.hpp"

#include "base/text.hpp"
#include "device/account.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

void require_granular(Device& device, std::size_t bytes) {
  require_own(device);
  const auto granularity = device.backend().granularity();
  if (bytes > 0 && bytes % granularity == 0) return;
  throw Error(Errc::invalid_argument, device.name(),
              text("memory on {} comes in multiples of {}, and {} bytes is not one", device.name(),
                   human_bytes(granularity), bytes));
}

Backing::Backing(Device& device, Hold memory, std::size_t bytes, Sharing sharing)
    : device_(&device),
      memory_(std::make_shared<Hold>(std::move(memory))),
      bytes_(bytes),
      sharing_(sharing) {}

Backing& Backing::operator=(Backing&& other) noexcept {
  std::swap(device_, other.device_);
  std::swap(memory_, other.memory_);
  std::swap(shared_, other.shared_);
  std::swap(charge_, other.charge_);
  std::swap(bytes_, other.bytes_);
  std::swap(sharing_, other.sharing_);
  return *this;
}

Backing::~Backing() {
  if (!memory_) return;
  const GpuPass pass(*device_);
  memory_ = nullptr;
}

Backing Backing::create(Device& device, std::size_t bytes, Sharing sharing) {
  require_granular(device, bytes);
  CapCharge charge;
  if (device.kind() == DeviceKind::cuda && sharing == Sharing::exclusive) {
    charge = memory_cap().charge(device, bytes);
    if (account() != nullptr) account()->take(device, bytes);
  }
  Backing made(device, device.backend().create_memory(bytes, sharing), bytes, sharing);
  made.charge_ = std::move(charge);
  if (sharing == Sharing::shareable && device.kind() == DeviceKind::cuda)
    made.shared_ = std::make_shared<Descriptor>((*made.memory_)->export_descriptor());
  return made;
}

Backing Backing::import(Device& device, int fd, std::size_t bytes) {
  require_granular(device, bytes);
  // CUDA does not export imported memory again: whoever passes it on keeps the descriptor.
  Backing imported(device, device.backend().import_memory(fd, bytes), bytes, Sharing::exclusive);
  if (device.kind() == DeviceKind::cuda)
    imported.shared_ = std::make_shared<Descriptor>(duplicate(fd, device.name()));
  return imported;
}

Descriptor Backing::export_descriptor() const {
  if (sharing_ != Sharing::shareable) {
    throw Error(Errc::invalid_argument, device_->name(),
                "only memory that this process created as shareable can be exported");
  }
  return shared_ ? duplicate(shared_->get(), device_->name()) : (*memory_)->export_descriptor();
}

}  // namespace vramp::detail
