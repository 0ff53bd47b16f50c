#include "device/fingerprint.hpp"

#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/kernel_module.hpp"

namespace vramp::detail {

std::vector<Fingerprint> fingerprint_chunks(Device& gpu,
                                            std::span<const std::span<std::byte>> chunks,
                                            std::uint64_t key) {
  constexpr unsigned kThreads = 512;
  std::vector<Fingerprint> prints(chunks.size());
  if (chunks.empty()) return prints;
  // Loaded for each use, so that it takes no GPU memory between them.
  KernelModule module(context_of(gpu.backend()));
  auto words = static_cast<unsigned>(chunks.front().size() / 16);
  std::vector<std::byte*> starts;
  for (const std::span<std::byte> chunk : chunks) starts.push_back(chunk.data());
  run_for_each_chunk(gpu, module.function("vramp_fingerprint"), kThreads, starts, {&words, &key},
                     std::as_writable_bytes(std::span(prints)));
  return prints;
}

}  // namespace vramp::detail
