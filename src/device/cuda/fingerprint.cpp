#include "device/fingerprint.hpp"

#include <array>
#include <cstring>

#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/kernel_module.hpp"
#include "device/pinned_buffer.hpp"
#include "vramp/stream.hpp"

namespace vramp::detail {
namespace {

constexpr unsigned kFingerprintThreads = 512;

}  // namespace

std::vector<Fingerprint> fingerprint_chunks(Device& gpu, std::span<std::byte* const> chunks,
                                            std::size_t chunk_bytes, std::uint64_t key) {
  std::vector<Fingerprint> prints(chunks.size());
  if (chunks.empty()) return prints;
  Context& context = context_of(gpu.backend());
  // Loaded for each use, so that it takes no GPU memory between them.
  KernelModule module(context);

  // In host memory, since the GPU may be full.
  const auto results = std::as_writable_bytes(std::span(prints));
  const PinnedBuffer exchange(gpu, chunks.size_bytes() + results.size());
  std::memcpy(exchange.bytes().data(), static_cast<const void*>(chunks.data()),
              chunks.size_bytes());
  CUdeviceptr list = 0;
  context.call("map host memory", &Driver::cuMemHostGetDevicePointer, &list,
               exchange.bytes().data(), 0U);
  CUdeviceptr output = list + chunks.size_bytes();
  auto words = static_cast<unsigned>(chunk_bytes / 16);
  std::array<void*, 4> parameters{&list, &words, &key, &output};

  const auto stream = gpu.backend().create_stream();
  context.call("run vramp's kernel", &Driver::cuLaunchKernel, module.function("vramp_fingerprint"),
               static_cast<unsigned>(chunks.size()), 1U, 1U, kFingerprintThreads, 1U, 1U, 0U,
               static_cast<CUstream>(stream->native_handle()), parameters.data(), nullptr);
  try {
    stream->synchronize();
  } catch (...) {
    gpu.backend().drain();  // What it writes to is about to go.
    throw;
  }
  std::memcpy(results.data(), &exchange.bytes()[chunks.size_bytes()], results.size());
  return prints;
}

}  // namespace vramp::detail
