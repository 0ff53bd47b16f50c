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

KernelModule::KernelModule(Context& context) : context_(context) {
  if (context.attempt(&Driver::cuModuleLoadData, &module_, vramp_kernel_machine_code) !=
      CUDA_SUCCESS)
    context.call("load vramp's kernel", &Driver::cuModuleLoadData, &module_, vramp_kernel_ptx);
}

KernelModule::~KernelModule() { context_.release(&Driver::cuModuleUnload, module_); }

CUfunction KernelModule::function(const char* name) {
  CUfunction found = nullptr;
  context_.call("load vramp's kernel", &Driver::cuModuleGetFunction, &found, module_, name);
  return found;
}

std::string_view kernel_ptx() noexcept { return vramp_kernel_ptx; }

}  // namespace vramp::detail
