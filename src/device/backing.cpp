#include "device/backing.hpp"

#include "base/text.hpp"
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

Backing::Backing(Device& device, std::unique_ptr<BackendMemory> memory, std::size_t bytes,
                 Sharing sharing)
    : device_(&device), memory_(std::move(memory)), bytes_(bytes), sharing_(sharing) {}

Backing Backing::create(Device& device, std::size_t bytes, Sharing sharing) {
  require_granular(device, bytes);
  return {device, device.backend().create_memory(bytes, sharing), bytes, sharing};
}

Backing Backing::import(Device& device, int fd, std::size_t bytes) {
  require_granular(device, bytes);
  // CUDA does not export imported memory again: whoever passes it on keeps the descriptor.
  return {device, device.backend().import_memory(fd, bytes), bytes, Sharing::exclusive};
}

Descriptor Backing::export_descriptor() const {
  if (sharing_ != Sharing::shareable) {
    throw Error(Errc::invalid_argument, device_->name(),
                "only memory that this process created as shareable can be exported");
  }
  return memory_->export_descriptor();
}

}  // namespace vramp::detail
