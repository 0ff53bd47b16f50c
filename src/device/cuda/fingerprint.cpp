#include "device/fingerprint.hpp"

#include <array>
#include <cstring>

#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/driver.hpp"
#include "device/pinned_buffer.hpp"
#include "vramp/stream.hpp"

// The build makes both files; see cmake/Kernels.cmake.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    "vramp_kernel_machine_code: .incbin \"" VRAMP_KERNEL_FILES
    ".fatbin\"\n"
    "vramp_kernel_ptx: .incbin \"" VRAMP_KERNEL_FILES
    ".ptx\"\n"
    ".byte 0\n"
    ".popsection");

// NOLINTBEGIN(modernize-avoid-c-arrays): only the assembler knows their sizes.
extern "C" [[gnu::visibility("hidden")]] const char vramp_kernel_machine_code[];
extern "C" [[gnu::visibility("hidden")]] const char vramp_kernel_ptx[];
// NOLINTEND(modernize-avoid-c-arrays)

namespace vramp::detail {
namespace {

constexpr unsigned kFingerprintThreads = 512;

/// Loaded for each use, so that it takes no GPU memory between them and survives a context's reset.
class KernelModule {
 public:
  explicit KernelModule(Context& context) : context_(context) {
    if (context.attempt(&Driver::cuModuleLoadData, &module_, vramp_kernel_machine_code) !=
        CUDA_SUCCESS)
      context.call("load vramp's kernel", &Driver::cuModuleLoadData, &module_, vramp_kernel_ptx);
  }
  KernelModule(const KernelModule&) = delete;
  KernelModule& operator=(const KernelModule&) = delete;
  ~KernelModule() { context_.release(&Driver::cuModuleUnload, module_); }

  CUfunction function(const char* name) {
    CUfunction found = nullptr;
    context_.call("load vramp's kernel", &Driver::cuModuleGetFunction, &found, module_, name);
    return found;
  }

 private:
  Context& context_;
  CUmodule module_ = nullptr;
};

}  // namespace

std::string_view kernel_ptx() noexcept { return vramp_kernel_ptx; }

std::vector<Fingerprint> fingerprint_chunks(Device& gpu, std::span<std::byte* const> chunks,
                                            std::size_t chunk_bytes, std::uint64_t key) {
  std::vector<Fingerprint> prints(chunks.size());
  if (chunks.empty()) return prints;
  Context& context = context_of(gpu.backend());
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
