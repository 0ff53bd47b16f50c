// The driver's stream-ordered pools. Every block has addresses of its own, which stop working when
// its free has run; the pool then holds as many bytes, up to its threshold.

#include <algorithm>

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

struct DriverPool {
  int gpu = current_gpu();
  std::size_t threshold = 0;
  std::size_t in_blocks = 0;
  std::size_t kept = 0;

  void keep(std::size_t bytes) {
    state().used_by_gpu[gpu] += bytes - kept;
    kept = bytes;
  }
};

using PoolHandle = std::shared_ptr<DriverPool>;

PoolHandle& pool_of(CUmemoryPool pool) { return *reinterpret_cast<PoolHandle*>(pool); }

std::map<CUdeviceptr, PoolHandle>& pool_blocks() {
  static auto* const blocks = new std::map<CUdeviceptr, PoolHandle>;
  return *blocks;
}

CUmemoryPool current_pool = nullptr;  // Null for the default one.

/// Returns the step that frees it.
std::function<void()> take_back(CUdeviceptr address) {
  const auto block = pool_blocks().extract(address);
  require(!block.empty(), "a block of a pool is freed once");
  return [address, pool = block.mapped()] {
    const std::size_t bytes = state().reservations.extract(address).mapped();
    state().mappings.erase(address);
    pool->in_blocks -= bytes;
    pool->keep(std::min(pool->kept + bytes, pool->threshold));
  };
}

}  // namespace
}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps* /*properties*/) {
  return call(Needs::context, [&] {
    *pool = reinterpret_cast<CUmemoryPool>(new PoolHandle(std::make_shared<DriverPool>()));
    ++state().pools_and_user_objects;
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceGetDefaultMemPool(CUmemoryPool* pool, CUdevice /*device*/) {
  return call(Needs::context, [&] {
    static auto* const only = new PoolHandle(std::make_shared<DriverPool>());
    *pool = reinterpret_cast<CUmemoryPool>(only);
    return CUDA_SUCCESS;
  });
}

CUresult cuDeviceSetMemPool(CUdevice /*device*/, CUmemoryPool pool) {
  current_pool = pool;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetMemPool(CUmemoryPool* pool, CUdevice device) {
  *pool = current_pool;
  return *pool != nullptr ? CUDA_SUCCESS : cuDeviceGetDefaultMemPool(pool, device);
}

CUresult cuMemSetMemPool(CUmemLocation* location, CUmemAllocationType /*type*/, CUmemoryPool pool) {
  return cuDeviceSetMemPool(location->id, pool);
}

CUresult cuMemGetMemPool(CUmemoryPool* pool, CUmemLocation* location,
                         CUmemAllocationType /*type*/) {
  return cuDeviceGetMemPool(pool, location->id);
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  return call(Needs::context_and_never_fails, [&] {
    if (current_pool == pool) current_pool = nullptr;
    pool_of(pool)->keep(pool_of(pool)->threshold = 0);
    delete &pool_of(pool);
    --state().pools_and_user_objects;
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return call(Needs::context, [&] {
    if (attribute == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
      pool_of(pool)->threshold = *static_cast<cuuint64_t*>(value);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolGetAttribute(CUmemoryPool pool, CUmemPool_attribute attribute, void* value) {
  return call(Needs::context, [&] {
    require(attribute >= CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, "the fake knows the attribute");
    // It keeps no peaks, and gives the present figures for those.
    const bool is_reserved = attribute < CU_MEMPOOL_ATTR_USED_MEM_CURRENT;
    *static_cast<cuuint64_t*>(value) =
        pool_of(pool)->in_blocks + (is_reserved ? pool_of(pool)->kept : 0);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t bytes) {
  return call(Needs::context_and_never_fails, [&] {
    pool_of(pool)->keep(std::min(pool_of(pool)->kept, bytes));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* address, size_t bytes, CUmemoryPool handle,
                                 CUstream stream) {
  return call(Needs::context, [&] {
    require(live_stream(stream).capture == nullptr, "the fake has no graph memory");
    // Frees that never ran would keep a descriptor each.
    if (Queue& queue = *live_stream(stream).queue; queue.steps.size() > 500)
      queue.run_until(queue.end());
    DriverPool& pool = *pool_of(handle);
    if (bytes > pool.kept + free_bytes(pool.gpu)) return CUDA_ERROR_OUT_OF_MEMORY;
    pool.keep(pool.kept - std::min(pool.kept, bytes));
    pool.in_blocks += bytes;
    *address = map_new_memory(bytes);
    pool_blocks()[*address] = pool_of(handle);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream stream) {
  CUmemoryPool pool = nullptr;
  const CUresult found = cuDeviceGetMemPool(&pool, 0);
  return found != CUDA_SUCCESS ? found : cuMemAllocFromPoolAsync(address, bytes, pool, stream);
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  return call(Needs::context_and_never_fails, [&] {
    require(live_stream(stream).capture == nullptr, "only graph memory is freed in a capture");
    add_step(stream, take_back(address));
    return CUDA_SUCCESS;
  });
}

CUresult cuMemFree(CUdeviceptr address) {
  return call(Needs::context_and_never_fails, [&] {
    if (state().plain_allocations.contains(address)) {
      for (const auto& queue : state().queues) queue->run_until(queue->end());
      free_plain_allocation(address);
    } else if (pool_blocks().contains(address)) {
      take_back(address)();
    } else {
      return CUDA_ERROR_INVALID_VALUE;
    }
    return CUDA_SUCCESS;
  });
}
