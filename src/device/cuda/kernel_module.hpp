#pragma once

#include "device/cuda/renewable.hpp"

namespace vramp::detail {

/// kernels.cu, loaded on one GPU.
class KernelModule {
 public:
  explicit KernelModule(Context& context);

  /// The result lasts only until the context is reset, so ask at each launch.
  CUfunction function(const char* name);

 private:
  Context& context_;
  Renewable<CUmodule> module_;
};

}  // namespace vramp::detail
