#include "device/cuda/cuda_pool.hpp"

namespace vramp::detail {
namespace {

class CudaPool final : public BackendPool {
 public:
  CudaPool(Context& context, CUmemLocation location) : context_(context) {
    CUmemPoolProps wanted{};
    wanted.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    wanted.location = location;
    context_.call("create a pool", &Driver::cuMemPoolCreate, &pool_, &wanted);
  }
  ~CudaPool() override { context_.release(&Driver::cuMemPoolDestroy, pool_); }

  void set_release_threshold(cuuint64_t bytes) {
    context_.call("set up a pool", &Driver::cuMemPoolSetAttribute, pool_,
                  CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &bytes);
  }

  void* allocate(std::size_t bytes, BackendStream& stream) override {
    CUdeviceptr address = 0;
    const CUresult result = context_.attempt(&Driver::cuMemAllocFromPoolAsync, &address, bytes,
                                             pool_, static_cast<CUstream>(stream.native_handle()));
    if (result == CUDA_ERROR_OUT_OF_MEMORY) return nullptr;
    context_.check(result, "allocate memory");
    return reinterpret_cast<void*>(address);
  }

  void free(void* address, BackendStream& stream) noexcept override {
    context_.release(&Driver::cuMemFreeAsync, device_pointer(address),
                     static_cast<CUstream>(stream.native_handle()));
  }

  void free_unused(void* address) noexcept override {
    context_.release(&Driver::cuMemFree, device_pointer(address));
  }

  void trim() noexcept override { context_.release(&Driver::cuMemPoolTrimTo, pool_, 0U); }

  std::size_t reserved() override {
    cuuint64_t bytes = 0;
    context_.call("examine a pool", &Driver::cuMemPoolGetAttribute, pool_,
                  CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, &bytes);
    return bytes;
  }

  [[nodiscard]] CUmemoryPool handle() const noexcept { return pool_; }

 private:
  Context& context_;
  CUmemoryPool pool_ = nullptr;
};

class PlainCudaPool final : public PlainDriverPool {
 public:
  PlainCudaPool(Context& context, CUmemLocation location)
      : driver_(context.driver()), pool_(context, location) {
    pool_.set_release_threshold(UINT64_MAX);
    context.check(context.enter(), "use the context");
  }
  ~PlainCudaPool() override {
    CUcontext popped = nullptr;
    driver_.cuCtxPopCurrent(&popped);
  }

  void* allocate(std::size_t bytes, void* native_stream) override {
    CUdeviceptr address = 0;
    driver_.cuMemAllocFromPoolAsync(&address, bytes, pool_.handle(),
                                    static_cast<CUstream>(native_stream));
    return reinterpret_cast<void*>(address);
  }

  void free(void* address, void* native_stream) override {
    driver_.cuMemFreeAsync(device_pointer(address), static_cast<CUstream>(native_stream));
  }

 private:
  const Driver& driver_;
  CudaPool pool_;
};

}  // namespace

std::unique_ptr<BackendPool> make_cuda_pool(Context& context, CUmemLocation location,
                                            std::uint64_t release_threshold) {
  auto pool = std::make_unique<CudaPool>(context, location);
  pool->set_release_threshold(release_threshold);
  return pool;
}

std::unique_ptr<PlainDriverPool> make_plain_pool(Context& context, CUmemLocation location) {
  return std::make_unique<PlainCudaPool>(context, location);
}

}  // namespace vramp::detail
