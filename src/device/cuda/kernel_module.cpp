#include "device/cuda/kernel_module.hpp"

#include "device/fingerprint.hpp"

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

/// The machine code needs a driver as new as the compiler. The PTX is for all the others.
CUmodule load_kernels(Context& context) {
  CUmodule module = nullptr;
  if (context.attempt(&Driver::cuModuleLoadData, &module, vramp_kernel_machine_code) !=
      CUDA_SUCCESS)
    context.call("load vramp's kernel", &Driver::cuModuleLoadData, &module, vramp_kernel_ptx);
  return module;
}

}  // namespace

KernelModule::KernelModule(Context& context)
    : context_(context), module_(context, load_kernels, &Driver::cuModuleUnload) {}

CUfunction KernelModule::function(const char* name) {
  CUfunction found = nullptr;
  context_.call("load vramp's kernel", &Driver::cuModuleGetFunction, &found, module_.get(), name);
  return found;
}

std::string_view kernel_ptx() noexcept { return vramp_kernel_ptx; }

}  // namespace vramp::detail
