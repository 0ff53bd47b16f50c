// RMM's resources, for `vramp bench alloc --peers`. bench/build_rmm_peers.sh builds it.

#include <cuda_runtime_api.h>
#include <rmm/mr/arena_memory_resource.hpp>
#include <rmm/mr/binning_memory_resource.hpp>
#include <rmm/mr/cuda_async_memory_resource.hpp>
#include <rmm/mr/cuda_memory_resource.hpp>
#include <rmm/mr/pool_memory_resource.hpp>

#include "bench/contender.hpp"

namespace {

using vramp::detail::Contender, vramp::detail::Peer;

template <class Resource>
class OnRmm final : public Contender {
 public:
  template <class Make>
  OnRmm(const Make& make, std::size_t bytes, void* stream)
      : resource_(make(bytes)), stream_(static_cast<cudaStream_t>(stream)) {}

  void* allocate(std::size_t bytes) override { return resource_.allocate(stream_, bytes, 256); }
  void free(void* address, std::size_t bytes) override {
    resource_.deallocate(stream_, address, bytes, 256);
  }

 private:
  Resource resource_;
  cuda::stream_ref stream_;
};

/// `make(bytes)` returns the resource, with all that it will need already in it.
template <class Make>
Peer peer(const char* name, Make make) {
  return {name, [make](int ordinal, void* stream, std::size_t bytes) {
            cudaSetDevice(ordinal);
            return std::make_unique<OnRmm<decltype(make(bytes))>>(make, bytes, stream);
          }};
}

auto pool(std::size_t bytes) {
  return rmm::mr::pool_memory_resource(rmm::mr::cuda_memory_resource(), bytes);
}
auto arena(std::size_t bytes) {
  return rmm::mr::arena_memory_resource(rmm::mr::cuda_memory_resource(), bytes);
}

}  // namespace

void vramp_bench_peers(std::vector<Peer>& peers) {
  using rmm::mr::binning_memory_resource;
  peers = {
      peer("RMM pool", pool),
      peer("RMM arena", arena),
      peer("RMM bins to 4 MiB over pool",
           [](std::size_t bytes) { return binning_memory_resource(pool(bytes), 8, 22); }),
      peer("RMM bins to 4 MiB over arena",
           [](std::size_t bytes) { return binning_memory_resource(arena(bytes), 8, 22); }),
      peer("RMM async",
           [](std::size_t bytes) { return rmm::mr::cuda_async_memory_resource(bytes); }),
  };
}
