#include "device/address_range.hpp"

#include "base/text.hpp"
#include "device/mappings.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

AddressRange::AddressRange(Device& device, std::size_t bytes) : device_(device) {
  require_granular(device, bytes);
  addresses_ = device.backend().reserve(bytes);
}

AddressRange::~AddressRange() {
  Backend& backend = device_.backend();
  if (backend.fork_guard().inherited()) return;
  if (!mapped_.empty()) backend.drain();
  for (const auto& [offset, bytes] : mapped_) remove(addresses_.subspan(offset, bytes));
  backend.unreserve(addresses_);
}

void AddressRange::map(std::size_t offset, const Backing& backing) {
  const auto refuse = [&](std::string_view reason) {
    return Error(Errc::invalid_argument, device_.name(),
                 text("cannot map {} at offset {} of a range on {}: {}",
                      human_bytes(backing.size()), offset, device_.name(), reason));
  };
  if (backing.device_ != &device_) throw refuse("the memory is another device's");
  if (offset % device_.backend().granularity() != 0) throw refuse("the offset is not aligned");
  if (offset > addresses_.size() || backing.size() > addresses_.size() - offset) {
    throw refuse("it passes the end");
  }
  const auto after = mapped_.lower_bound(offset + backing.size());
  if (after != mapped_.begin()) {
    const auto& [start, bytes] = *std::prev(after);
    if (start + bytes > offset) throw refuse("other memory is mapped there");
  }
  const auto entry = mapped_.emplace_hint(after, offset, backing.size());
  const auto target = addresses_.subspan(offset, backing.size());
  const GpuPass pass(device_);
  try {
    if (is_gpu())
      register_mapping(
          {&device_, target, {}, backing.memory_, backing.shared_, nullptr, backing.charge_});
    (*backing.memory_)->map_at(target);
  } catch (...) {
    if (is_gpu()) unregister_mapping(target.data());
    mapped_.erase(entry);
    throw;
  }
}

void AddressRange::unmap(std::size_t offset) {
  const auto entry = mapped_.find(offset);
  if (entry == mapped_.end()) {
    throw Error(Errc::invalid_argument, device_.name(),
                text("no memory starts at offset {} of this range on {}", offset, device_.name()));
  }
  remove(addresses_.subspan(offset, entry->second));
  mapped_.erase(entry);
}

void AddressRange::remove(std::span<std::byte> mapped) noexcept {
  const GpuPass pass(device_);
  if (is_gpu()) unregister_mapping(mapped.data());
  device_.backend().unmap(mapped);
}

void AddressRange::set_access(Access access) { set_access(0, addresses_.size(), access); }

void AddressRange::set_access(std::size_t offset, std::size_t bytes, Access access) {
  const GpuPass pass(device_);
  const auto last = mapped_.lower_bound(offset + bytes);
  // One call for each run of neighbours, since the driver charges by the call.
  for (auto entry = mapped_.lower_bound(offset); entry != last;) {
    const std::size_t start = entry->first;
    std::size_t end = start;
    for (; entry != last && entry->first == end; ++entry) end += entry->second;
    const auto run = addresses_.subspan(start, end - start);
    device_.backend().set_access(run, access);
    if (is_gpu()) register_access(run, access);
  }
}

}  // namespace vramp::detail
