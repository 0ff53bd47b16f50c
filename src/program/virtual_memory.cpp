#include "program/virtual_memory.hpp"

#include <algorithm>

#include "device/cuda/cuda_backend.hpp"
#include "device/discovery.hpp"
#include "program/program.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

class ParkedAllocation final : public ForeignMemory {
 public:
  explicit ParkedAllocation(std::shared_ptr<VirtualAllocation> allocation)
      : allocation_(std::move(allocation)) {}

  void release(Device& gpu) noexcept override {
    for (std::size_t i = 0; i < allocation_->references; ++i)
      context_of(gpu.backend()).release(&Driver::cuMemRelease, allocation_->handle);
  }

  void map_anew(Device& gpu, std::span<std::byte> addresses) override {
    Context& context = context_of(gpu.backend());
    AllocationHandle handle = 0;
    CUresult result = context.attempt(&Driver::cuMemCreate, &handle, addresses.size(),
                                      &allocation_->properties, 0U);
    if (result == CUDA_ERROR_OUT_OF_MEMORY)
      throw OutOfMemory(gpu.name(), addresses.size(), gpu.memory().free);
    context.check(result, "allocate memory");
    result = context.attempt(&Driver::cuMemMap, device_pointer(addresses.data()), addresses.size(),
                             0U, handle, 0U);
    if (result != CUDA_SUCCESS || allocation_->references == 0)
      context.release(&Driver::cuMemRelease, handle);
    context.check(result, "map memory");
    for (std::size_t i = 1; i < allocation_->references; ++i)
      context.attempt(&Driver::cuMemRetainAllocationHandle, &handle, addresses.data());
    with_virtual_memory([&](VirtualMemory& /*memory*/) { allocation_->handle = handle; });
  }

 private:
  std::shared_ptr<VirtualAllocation> allocation_;
};

}  // namespace

std::set<const Obstacle*> obstacles_among_mappings() {
  std::set<const Obstacle*> found;
  with_virtual_memory([&](const VirtualMemory& memory) {
    for (const auto& [name, allocation] : memory.by_name) found.insert(allocation->obstacle);
    for (const auto& [address, mapping] : memory.by_address)
      found.insert(mapping.allocation->obstacle);
  });
  Share::visit_all([&](const Share& share) {
    if (share.is_pinned_by(ShareTable::Pin::unseen_imports)) found.insert(&kExportedMemory);
    if (share.is_pinned_by(ShareTable::Pin::other_uses)) found.insert(&kUnfollowedMemory);
  });
  found.erase(nullptr);
  return found;
}

bool has_host_memory_open_to_cpu() {
  return with_virtual_memory([](const VirtualMemory& memory) {
    return std::ranges::any_of(
        memory.by_address, [](const auto& entry) { return is_open_to_cpu(entry.second.granted); });
  });
}

bool has_mappings_for_the_driver() {
  return with_virtual_memory([](const VirtualMemory& memory) {
    const auto is_not_parked = [](const auto& entry) {
      return !entry.second.allocation->share && !entry.second.can_be_parked();
    };
    const auto is_not_mapped = [](const auto& entry) {
      return !entry.second->share && entry.second->mappings == 0;
    };
    return std::ranges::any_of(memory.by_address, is_not_parked) ||
           std::ranges::any_of(memory.by_name, is_not_mapped);
  });
}

std::map<Device*, HeldBytes> bytes_of_shares() {
  std::map<Device*, HeldBytes> held;
  Share::visit_all([&](const Share& share) {
    if (share.home() == nullptr) return;
    HeldBytes& on_gpu = held[share.home()];
    (share.is_owned() ? on_gpu.own : on_gpu.shared) += share.size();
    if (share.is_owned() && share.handle() == 0) on_gpu.evacuated += share.size();
  });
  return held;
}

std::map<Device*, HeldBytes> held_bytes() {
  std::map<Device*, HeldBytes> held = unshared_bytes();
  for (const auto& [gpu, shares] : bytes_of_shares()) {
    held[gpu].own += shares.own;
    held[gpu].evacuated += shares.evacuated;
    held[gpu].shared += shares.shared;
  }
  return held;
}

std::map<Device*, HeldBytes> unshared_bytes() {
  const auto by_ordinal = with_virtual_memory([](const VirtualMemory& memory) {
    std::map<int, std::size_t> sums;
    const auto add = [&](const VirtualAllocation& allocation, std::size_t parts) {
      if (!allocation.share && allocation.properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE)
        sums[allocation.properties.location.id] += allocation.bytes / parts;
    };
    for (const auto& [name, allocation] : memory.by_name) {
      if (allocation->mappings == 0) add(*allocation, 1);
    }
    for (const auto& [address, mapping] : memory.by_address)
      add(*mapping.allocation, mapping.allocation->mappings);
    return sums;
  });
  std::map<Device*, HeldBytes> held = mapped_bytes();
  for (const auto& [ordinal, bytes] : by_ordinal)
    held[survey_gpus().gpus.at(static_cast<std::size_t>(ordinal))].own += bytes;
  return held;
}

std::vector<Mapping> parkable_mappings() {
  std::vector<Mapping> all = with_virtual_memory([](const VirtualMemory& memory) {
    std::vector<Mapping> found;
    for (const auto& [address, mapping] : memory.by_address) {
      if (!mapping.can_be_parked()) continue;
      found.push_back({mapping.gpu,
                       {reinterpret_cast<std::byte*>(address), mapping.bytes},
                       mapping.access,
                       {},
                       nullptr,
                       std::make_shared<ParkedAllocation>(mapping.allocation)});
    }
    return found;
  });
  std::ranges::move(usable_mappings(), std::back_inserter(all));
  return all;
}

}  // namespace vramp::detail
