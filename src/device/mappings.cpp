#include "device/mappings.hpp"

#include <map>
#include <mutex>

#include "device/interception.hpp"

namespace vramp::detail {
namespace {

struct MappingRegistry {
  std::mutex mutex;
  std::map<std::byte*, Mapping> by_address;
};

}  // namespace

void Mapping::evacuate() const noexcept {
  device->backend().unmap(addresses);
  if (const auto backing = hold.lock()) *backing = nullptr;
  if (foreign) foreign->release(*device);
}

void Mapping::reinstate() const {
  Backend& backend = device->backend();
  if (foreign) {
    foreign->map_anew(*device, addresses);
  } else {
    auto memory = shared ? backend.import_memory(shared->get(), addresses.size())
                         : backend.create_memory(addresses.size(), Sharing::exclusive);
    memory->map_at(addresses);
    if (const auto backing = hold.lock()) *backing = std::move(memory);
  }
  try {
    backend.set_access(addresses, shared ? access.value_or(Access::read) : Access::read_write);
  } catch (...) {
    evacuate();
    throw;
  }
}

void register_mapping(Mapping mapping) {
  auto& registry = process_local<MappingRegistry>();
  const std::scoped_lock lock(registry.mutex);
  std::byte* const start = mapping.addresses.data();
  registry.by_address.insert_or_assign(start, std::move(mapping));
}

void register_access(std::span<std::byte> addresses, Access access) {
  auto& registry = process_local<MappingRegistry>();
  const std::scoped_lock lock(registry.mutex);
  const auto last = registry.by_address.lower_bound(addresses.data() + addresses.size());
  for (auto entry = registry.by_address.lower_bound(addresses.data()); entry != last; ++entry)
    entry->second.access = access;
}

void unregister_mapping(std::byte* start) noexcept {
  auto& registry = process_local<MappingRegistry>();
  const std::scoped_lock lock(registry.mutex);
  registry.by_address.erase(start);
}

std::vector<Mapping> usable_mappings() {
  std::vector<Mapping> usable = programs_mappings();
  auto& registry = process_local<MappingRegistry>();
  const std::scoped_lock lock(registry.mutex);

  for (const auto& [start, mapping] : registry.by_address) {
    if (mapping.access) usable.push_back(mapping);
  }
  return usable;
}

}  // namespace vramp::detail
