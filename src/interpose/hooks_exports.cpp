// Virtual memory that the program exports or imports by itself, as NCCL does. Between processes
// under `vramp run` it becomes a share. Any other use is an obstacle to a checkpoint.

#include <utility>

#include "base/failure.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/share_exchange.hpp"
#include "device/discovery.hpp"
#include "interpose/allocation_names.hpp"
#include "program/share_tags.hpp"

namespace vramp::detail {
namespace {

constexpr auto kDescriptorType = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// A GPU on which the process has a context already, and `preferred` if that is one. These calls
/// need no current context, and vramp's would start one.
Device& gpu_for_calls(const CUmemLocation& preferred) {
  const std::vector<Device*>& gpus = survey_gpus().gpus;
  Device* const home = preferred.type == CU_MEM_LOCATION_TYPE_DEVICE
                           ? gpus.at(static_cast<std::size_t>(preferred.id))
                           : nullptr;
  if (home != nullptr && context_of(home->backend()).if_active() != nullptr) return *home;
  if (Device* const current = gpu_of_current_context()) return *current;
  const std::vector<Device*> used = gpus_in_use();
  if (!used.empty()) return *used.front();
  return home != nullptr ? *home : *gpus.front();
}

void set_obstacle(VirtualAllocation& allocation, const Obstacle& obstacle) {
  with_virtual_memory([&](VirtualMemory& /*memory*/) { allocation.add_obstacle(obstacle); });
}

CUresult hook_export(const DriverCall& call) {
  const CUresult result = with_handles<1>(call);
  if (result != CUDA_SUCCESS) return result;
  bool can_be_followed = false;
  const auto allocation = with_virtual_memory([&](const VirtualMemory& memory) {
    auto found = memory.find(call.argument(1));
    can_be_followed = found && found->obstacle == nullptr && !found->backs_an_array &&
                      (!found->share || found->share->key().exporter == own_share_number());
    return found;
  });
  if (!allocation) return result;
  const auto follow = [&] {
    serve_shares();
    const auto share = turn_into_share(*allocation);
    tag_descriptor(call.result<int>(), share->key());
    share->note_export();
  };
  if (call.argument<CUmemAllocationHandleType>(2) != kDescriptorType) {
    set_obstacle(*allocation, kFabricMemory);
  } else if (!can_be_followed || failure_of(follow)) {
    set_obstacle(*allocation, kUnfollowedMemory);
  }
  return result;
}

/// Null unless a process under `vramp run` has exported that descriptor, and the memory is still
/// there. The descriptor only names it, since a suspension may have replaced the memory since.
std::shared_ptr<Share> share_behind(int fd) {
  const auto key = tag_of_descriptor(fd);
  if (!key) return nullptr;
  if (key->exporter != own_share_number()) {
    auto joined = ShareSource(key->exporter).join(*key, gpu_for_calls({}));
    return joined ? joined : Share::find(*key);
  }
  auto own = Share::find(*key);
  if (own) own->note_import();
  return own;
}

CUresult hook_import(const DriverCall& call) {
  const bool is_descriptor = call.argument<CUmemAllocationHandleType>(2) == kDescriptorType;
  const auto share =
      is_descriptor && call.argument(0) != 0 ? share_behind(call.argument<int>(1)) : nullptr;
  return after(share ? CUDA_SUCCESS : call.proceed(), [&](VirtualMemory& memory) {
    auto& handle = call.result<AllocationHandle>();
    if (!share) {
      add_obstacle(memory, is_descriptor ? kImportedMemory : kFabricMemory, handle);
      return;
    }
    handle = 0;
    memory.add_reference(
        std::make_shared<VirtualAllocation>(VirtualAllocation{
            .bytes = share->size(), .properties = share->properties(), .share = share}),
        handle);
  });
}

CUresult hook_create_multicast(const DriverCall& call) {
  return after(call.proceed(), [&](VirtualMemory& memory) {
    add_obstacle(memory, kMulticast, call.result<AllocationHandle>());
  });
}

/// The memory that is bound is the last of those handles. It has to stay where it is.
template <const Obstacle& Kind, std::size_t... Position>
CUresult hook_bind_memory(const DriverCall& call) {
  return after(with_handles<Position...>(call), [&](const VirtualMemory& memory) {
    if (const auto allocation = memory.find(call.argument(std::max({Position...}))))
      allocation->add_obstacle(Kind);
  });
}

/// The memory at that address may be vramp's, which a suspension would move.
CUresult hook_bind_address(const DriverCall& call) {
  const CUresult result = with_handles<0>(call);
  if (result == CUDA_SUCCESS) note_lasting_obstacle(kBoundToMulticast);
  return result;
}

constexpr std::array kExportHooks{
    Hook{"cuMemExportToShareableHandle", hook_export},
    Hook{"cuMemImportFromShareableHandle", hook_import},
    Hook{"cuMulticastCreate", hook_create_multicast},
    Hook{"cuMulticastAddDevice", with_handles<0>},
    Hook{"cuMulticastBindAddr", hook_bind_address},
    Hook{"cuMulticastBindAddr_v2", hook_bind_address},
    Hook{"cuMulticastBindMem", hook_bind_memory<kMulticast, 0, 2>},
    Hook{"cuMulticastBindMem_v2", hook_bind_memory<kMulticast, 0, 3>},
    Hook{"cuMulticastUnbind", with_handles<0>},
    Hook{"cuLogicalEndpointBindMem", hook_bind_memory<kLentMemory, 3>},
};

}  // namespace

std::span<const Hook> export_hooks() { return kExportHooks; }

std::shared_ptr<Share> turn_into_share(VirtualAllocation& allocation) {
  Device& gpu = gpu_for_calls(allocation.properties.location);
  std::size_t surplus = 0;
  auto share = with_virtual_memory([&](VirtualMemory& /*memory*/) {
    if (allocation.share) return allocation.share;
    if (allocation.references == 0)
      throw Error(Errc::not_found, "handle", "another thread has released the memory");
    allocation.share =
        Share::create(gpu, {allocation.bytes, allocation.properties, allocation.handle});
    allocation.handle = 0;
    surplus = allocation.references - 1;
    return allocation.share;
  });
  for (; surplus > 0; --surplus) started_driver().cuMemRelease(share->handle());
  return share;
}

}  // namespace vramp::detail
