// vramp::CcclResource, through CCCL's own type-erased reference. It needs a GPU or the fake driver.

#define LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
#include <vramp/cccl.hpp>
#include <vramp/vramp.hpp>

#include <cstdio>
#include <string>

int main() {
  constexpr std::size_t kBytes = 1000;
  vramp::Device& device = vramp::Device::open("cuda");
  vramp::Stream stream(device);
  const cuda::stream_ref ordered(static_cast<cudaStream_t>(stream.native_handle()));
  vramp::CcclResource resource(device);
  const auto report = [&] { std::printf("%zu ", vramp::Manager::of(device).statistics().live); };

#if CCCL_VERSION >= 3001000
  cuda::mr::resource_ref<cuda::mr::device_accessible> any(resource);
  void* first = any.allocate(ordered, kBytes, 16);
  void* second = any.allocate_sync(kBytes, 256);
#else
  cuda::mr::async_resource_ref<cuda::mr::device_accessible> any(resource);
  void* first = any.allocate_async(kBytes, 16, ordered);
  void* second = any.allocate(kBytes, 256);
#endif
  report();

  std::string copy(3, '?');
  stream.fill(first, std::byte{'x'}, kBytes);
  stream.copy(second, first, kBytes);
  stream.download(std::as_writable_bytes(std::span(copy)), second);
  stream.synchronize();

#if CCCL_VERSION >= 3001000
  any.deallocate(ordered, first, kBytes, 16);
  any.deallocate_sync(second, kBytes, 256);
#else
  any.deallocate_async(first, kBytes, 16, ordered);
  any.deallocate(second, kBytes, 256);
#endif
  report();
  std::printf("%s %s\n", copy.c_str(), resource == vramp::CcclResource(device) ? "equal" : "other");
}
