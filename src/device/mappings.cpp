#include "device/mappings.hpp"

#include <map>

#include "base/failure.hpp"
#include "base/mutex.hpp"
#include "device/account.hpp"

namespace vramp::detail {
namespace {

struct MappingRegistry {
  Mutex mutex;
  std::map<const std::byte*, Mapping> by_address GUARDED_BY(mutex);
  std::map<Device*, std::size_t> evacuated GUARDED_BY(mutex);
  std::map<const std::byte*, Descriptor> handed GUARDED_BY(mutex);
  Descriptor handed_marker GUARDED_BY(mutex);
};

void note_handed(const std::byte* start, Descriptor memory) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  if (!registry.handed_marker) registry.handed_marker = create_memory_file(kHandedMemoryLabel, 0);
  registry.handed[start] = std::move(memory);
}

void forget_handed(const std::byte* start) noexcept {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  if (registry.handed.erase(start) > 0 && registry.handed.empty()) registry.handed_marker = {};
}

void count_evacuated(const Mapping& mapping, bool is_evacuated) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  std::size_t& bytes = registry.evacuated[mapping.device];
  if (!mapping.shared && !mapping.share)
    bytes = is_evacuated ? bytes + mapping.addresses.size() : bytes - mapping.addresses.size();
}

template <class Test>
std::vector<Mapping> mappings_where(Test test) {
  std::vector<Mapping> found;
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  for (const auto& [start, mapping] : registry.by_address) {
    if (test(mapping)) found.push_back(mapping);
  }
  return found;
}

}  // namespace

void Mapping::evacuate() const noexcept {
  device->backend().unmap(addresses);
  if (const auto backing = hold.lock()) *backing = nullptr;
  if (foreign) foreign->release(*device);
  forget_handed(addresses.data());
  count_evacuated(*this, true);
}

void Mapping::take_room() const {
  if (!shared && account() != nullptr) account()->take_for_wake(*device, addresses.size());
}

void Mapping::reinstate(Descriptor handed) const {
  Backend& backend = device->backend();
  if (foreign) {
    foreign->map_anew(*device, addresses);
  } else {
    const int fd = shared ? shared->get() : handed.get();
    auto memory = fd >= 0 ? backend.import_memory(fd, addresses.size())
                          : backend.create_memory(addresses.size(), Sharing::exclusive);
    memory->map_at(addresses);
    if (const auto backing = hold.lock()) *backing = std::move(memory);
  }
  count_evacuated(*this, false);
  if (account() != nullptr) account()->finish_allocation();
  try {
    if (handed) note_handed(addresses.data(), std::move(handed));
    backend.set_access(addresses, shared ? access.value_or(Access::read) : Access::read_write);
  } catch (...) {
    evacuate();
    throw;
  }
}

std::vector<std::span<std::byte>> chunks_of(std::span<const Mapping> mappings) {
  std::vector<std::span<std::byte>> chunks;
  for (const Mapping& mapping : mappings) {
    const std::size_t chunk_bytes = mapping.device->backend().granularity();
    for (std::size_t at = 0; at < mapping.private_bytes(); at += chunk_bytes)
      chunks.push_back(mapping.addresses.subspan(at, chunk_bytes));
  }
  return chunks;
}

void register_mapping(Mapping mapping) {
  auto& registry = process_local<MappingRegistry>();
  MutexLock lock(registry.mutex);
  std::byte* const start = mapping.addresses.data();
  registry.by_address.insert_or_assign(start, std::move(mapping));
  lock.unlock();
  if (account() != nullptr) account()->finish_allocation();
}

void register_access(std::span<std::byte> addresses, Access access) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  const auto last = registry.by_address.lower_bound(addresses.data() + addresses.size());
  for (auto entry = registry.by_address.lower_bound(addresses.data()); entry != last; ++entry)
    entry->second.access = access;
}

void register_share(const std::byte* start, std::shared_ptr<Share> share) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  const auto found = registry.by_address.find(start);
  if (found != registry.by_address.end()) found->second.share = std::move(share);
}

void unregister_mapping(std::byte* start) noexcept {
  forget_handed(start);
  auto& registry = process_local<MappingRegistry>();
  MutexLock lock(registry.mutex);
  const auto removed = registry.by_address.extract(start);
  lock.unlock();  // The end of a share calls the driver.
}

std::shared_ptr<Share> share_mapped_at(const std::byte* start) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  const auto found = registry.by_address.find(start);
  return found != registry.by_address.end() ? found->second.share : nullptr;
}

std::vector<Mapping> mappings_of_shares() {
  return mappings_where([](const Mapping& mapping) { return mapping.share != nullptr; });
}

Device* gpu_of_mapping(const std::byte* address) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  const auto after = registry.by_address.upper_bound(address);
  if (after == registry.by_address.begin()) return nullptr;
  const Mapping& mapping = std::prev(after)->second;
  return address < mapping.addresses.data() + mapping.addresses.size() ? mapping.device : nullptr;
}

Descriptor descriptor_of_handed(const std::byte* start) {
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  const auto found = registry.handed.find(start);
  return found != registry.handed.end() ? duplicate(found->second.get(), "GPU memory")
                                        : Descriptor();
}

void renew_access(Device& gpu) {
  const auto is_open = [&](const Mapping& one) { return one.device == &gpu && one.access; };
  for (const Mapping& mapping : mappings_where(is_open)) {
    // Another thread may have unmapped it meanwhile.
    failure_of([&] {
      gpu.backend().set_access(mapping.addresses, mapping.access.value_or(Access::read));
    });
  }
}

std::map<Device*, HeldBytes> mapped_bytes() {
  std::map<Device*, HeldBytes> held;
  auto& registry = process_local<MappingRegistry>();
  const MutexLock lock(registry.mutex);
  for (const auto& [start, mapping] : registry.by_address) {
    if (mapping.share) continue;
    HeldBytes& on_gpu = held[mapping.device];
    (mapping.shared ? on_gpu.shared : on_gpu.own) += mapping.addresses.size();
    if (registry.handed.contains(start)) on_gpu.handed += mapping.addresses.size();
  }
  for (const auto& [gpu, bytes] : registry.evacuated) held[gpu].evacuated = bytes;
  return held;
}

std::vector<Mapping> usable_mappings() {
  return mappings_where([](const Mapping& mapping) { return mapping.access && !mapping.share; });
}

}  // namespace vramp::detail
