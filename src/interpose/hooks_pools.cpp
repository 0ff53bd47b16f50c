// The program's stream-ordered allocations, which come from ProgramHeap instead of the driver's
// pools. Left to the driver: what is allocated while a graph is being captured, pools that can be
// exported or have a limit, and everything in a process that sees several GPUs, which may share
// pools.

#include <map>

#include "base/failure.hpp"
#include "base/log.hpp"
#include "base/settings.hpp"
#include "base/sizes.hpp"
#include "device/account.hpp"
#include "device/discovery.hpp"
#include "interpose/hook.hpp"
#include "program/captures.hpp"
#include "program/pools.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {
namespace {

bool can_serve_pools() { return !legacy_ipc_setting() && survey_gpus().gpus.size() == 1; }

void know_default_pool(ServedPools& served) {
  if (served.default_pool != nullptr || !can_serve_pools() ||
      started_driver().cuDeviceGetDefaultMemPool(&served.default_pool, 0) != CUDA_SUCCESS)
    return;
  served.pools.try_emplace(served.default_pool);
  if (served.current == nullptr) served.current = served.default_pool;
}

CUresult allocate_by_pool(const DriverCall& call) {
  const Device* const gpu = memory_cap().limit() ? gpu_of_current_context() : nullptr;
  CapCharge charge;
  if (gpu != nullptr && failure_of([&] { charge = memory_cap().charge(*gpu, call.argument(1)); }))
    return CUDA_ERROR_OUT_OF_MEMORY;
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  note_unmanaged_memory("graph memory, or async pools that vramp cannot stand in for");
  note_charge_at(call.result(), std::move(charge), nullptr);
  return result;
}

/// A null `pool` is the current one.
CUresult allocate_in_order(const DriverCall& call, CUmemoryPool pool, void* stream) {
  Device* const gpu = can_serve_pools() ? gpu_of_current_primary_context() : nullptr;
  const std::size_t bytes = call.argument(1);
  const bool is_served = with_pools([&](ServedPools& served) {
    know_default_pool(served);
    return served.pools.contains(pool = pool != nullptr ? pool : served.current);
  });
  if (gpu == nullptr || !is_served || call.argument(0) == 0 || bytes == 0)
    return allocate_by_pool(call);
  // Or it would take piece after piece of what it may not get whole.
  if (account() != nullptr && bytes >= 64 * kMiB &&
      bytes > with_pools([](ServedPools& served) { return served.unused(); }) &&
      !account()->await_room(*gpu, bytes))
    release_freed_memory();
  std::byte* block = nullptr;
  for (int attempt = 0; block == nullptr; ++attempt) {
    try {
      if (!outside_captures([&] { block = program_heap().allocate_on(*gpu, bytes, stream); }))
        return allocate_by_pool(call);
    } catch (const OutOfMemory&) {
      if (attempt == 0 && release_freed_memory()) continue;
      // It grows by whole pieces, at either end of the block.
      if (attempt == 2 || account() == nullptr ||
          !account()->await_room(*gpu, bytes + (attempt == 0 ? 0 : 128 * kMiB)))
        return CUDA_ERROR_OUT_OF_MEMORY;
    } catch (const Error& error) {
      log(error.what());
      return allocate_by_pool(call);
    }
  }
  call.result() = device_pointer(block);
  add_program_block(
      {.kind = ProgramBlock::Kind::pooled, .gpu = gpu, .bytes = {block, bytes}, .pool = pool});
  with_pools([&](ServedPools& served) {
    PoolUse& use = served.pools[pool];
    use.most_used = std::max(use.most_used, use.used += bytes);
    use.most_reserved = std::max(use.most_reserved, use.used);
  });
  return CUDA_SUCCESS;
}

CUresult hook_allocate_async(const DriverCall& call) {
  return allocate_in_order(call, nullptr, call.stream(2));
}

CUresult hook_allocate_from_pool(const DriverCall& call) {
  auto* const pool = call.argument<CUmemoryPool>(2);
  return pool != nullptr ? allocate_in_order(call, pool, call.stream(3)) : call.proceed();
}

CUresult hook_create_pool(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  // Whatever later headers add, such as a limit, has to be zero.
  CUmemPoolProps plain{};
  plain.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  plain.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): it has no padding.
  if (std::memcmp(call.argument<const void*>(1), &plain, sizeof plain) == 0)
    with_pools([&](ServedPools& served) { served.pools[call.result<CUmemoryPool>()] = {}; });
  return result;
}

CUresult hook_destroy_pool(const DriverCall& call) {
  with_pools([&, pool = call.argument<CUmemoryPool>(0)](ServedPools& served) {
    if (pool == served.default_pool) return;
    served.pools.erase(pool);
    pools_may_hold_too_much() = true;
    if (served.current == pool) served.current = served.default_pool;
  });
  return end_object(call);
}

CUresult hook_choose_pool(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS)
    with_pools([&](ServedPools& served) { served.current = call.argument<CUmemoryPool>(1); });
  return result;
}

CUresult hook_choose_pool_at(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS &&
      call.argument<const CUmemLocation*>(0)->type == CU_MEM_LOCATION_TYPE_DEVICE &&
      call.argument<CUmemAllocationType>(1) == CU_MEM_ALLOCATION_TYPE_PINNED)
    with_pools([&](ServedPools& served) { served.current = call.argument<CUmemoryPool>(2); });
  return result;
}

CUresult hook_trim_pool(const DriverCall& call) {
  const CUresult result = call.proceed();
  auto* const pool = call.argument<CUmemoryPool>(0);
  const std::size_t keep = with_pools([&](const ServedPools& served) {
    if (!served.pools.contains(pool)) return SIZE_MAX;
    return served.bytes_to_keep([&](CUmemoryPool other, const PoolUse& /*use*/) {
      return other == pool ? call.argument(1) : 0;
    });
  });
  if (result == CUDA_SUCCESS) outside_captures([&] { program_heap().trim_finished(keep); });
  return result;
}

/// Adds vramp's share to the driver's figure, which is `fresh` if it could be asked.
std::optional<CUresult> give_pool_figure(const DriverCall& call,
                                         std::optional<std::uint64_t> fresh) {
  return with_pools([&](ServedPools& served) -> std::optional<CUresult> {
    const auto found = served.pools.find(call.argument<CUmemoryPool>(0));
    if (found == served.pools.end() || call.argument(2) == 0) return std::nullopt;
    PoolUse& use = found->second;
    const std::size_t reserved = served.reserved_by(found->first);
    use.most_reserved = std::max(use.most_reserved, reserved);
    const std::map<CUmemPool_attribute, std::size_t> shares{
        {CU_MEMPOOL_ATTR_USED_MEM_CURRENT, use.used},
        {CU_MEMPOOL_ATTR_USED_MEM_HIGH, use.most_used},
        {CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, reserved},
        {CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH, use.most_reserved}};
    const auto attribute = call.argument<CUmemPool_attribute>(1);
    if (!shares.contains(attribute)) return std::nullopt;
    if (fresh) use.by_driver[attribute] = *fresh;
    *call.argument<std::uint64_t*>(2) = use.by_driver[attribute] + shares.at(attribute);
    return CUDA_SUCCESS;
  });
}

CUresult hook_pool_attribute(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result == CUDA_SUCCESS &&
      call.argument<CUmemPool_attribute>(1) >= CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT)
    give_pool_figure(call, *call.argument<std::uint64_t*>(2));
  return result;
}

CUresult hook_set_pool_attribute(const DriverCall& call) {
  const CUresult result = call.proceed();
  if (result != CUDA_SUCCESS) return result;
  with_pools([&, attribute = call.argument<CUmemPool_attribute>(1)](ServedPools& served) {
    know_default_pool(served);
    const auto found = served.pools.find(call.argument<CUmemoryPool>(0));
    if (found == served.pools.end()) return;
    PoolUse& use = found->second;
    if (attribute == CU_MEMPOOL_ATTR_USED_MEM_HIGH) use.most_used = use.used;
    if (attribute == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) use.most_reserved = 0;
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) {
      use.release_threshold = *call.argument<const cuuint64_t*>(2);
      pools_may_hold_too_much() = true;
    }
  });
  return result;
}

template <CUmemoryPool ServedPools::* Which>
std::optional<CUresult> known_pool(const DriverCall& call) {
  CUmemoryPool pool = with_pools([](const ServedPools& served) {
    return served.default_pool != nullptr ? served.*Which : nullptr;
  });
  if (pool == nullptr || call.argument(0) == 0 || call.argument<CUdevice>(1) != 0)
    return std::nullopt;
  call.result<CUmemoryPool>() = pool;
  return CUDA_SUCCESS;
}

constexpr std::array kPoolHooks{
    Hook{"cuMemAllocAsync", hook_allocate_async},
    Hook{"cuMemAllocFromPoolAsync", hook_allocate_from_pool},
    Hook{"cuGraphAddMemAllocNode", allocate_by_pool},
    Hook{"cuMemPoolCreate", hook_create_pool},
    Hook{"cuMemPoolDestroy", hook_destroy_pool},
    Hook{"cuDeviceSetMemPool", hook_choose_pool},
    Hook{"cuMemSetMemPool", hook_choose_pool_at},
    Hook{"cuMemPoolTrimTo", hook_trim_pool},
    Hook{"cuMemPoolSetAttribute", hook_set_pool_attribute},
    Hook{"cuMemPoolGetAttribute", hook_pool_attribute,
         [](const DriverCall& call) { return give_pool_figure(call, {}); }},
    Hook{"cuDeviceGetDefaultMemPool", nullptr, known_pool<&ServedPools::default_pool>},
    Hook{"cuDeviceGetMemPool", nullptr, known_pool<&ServedPools::current>},
};

}  // namespace

std::span<const Hook> pool_hooks() { return kPoolHooks; }

}  // namespace vramp::detail
