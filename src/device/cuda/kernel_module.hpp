#pragma once

#include "device/cuda/driver.hpp"

namespace vramp::detail {

/// kernels.cu, loaded on one GPU.
class KernelModule {
 public:
  explicit KernelModule(Context& context);
  KernelModule(const KernelModule&) = delete;
  KernelModule& operator=(const KernelModule&) = delete;
  ~KernelModule();

  CUfunction function(const char* name);

 private:
  Context& context_;
  CUmodule module_ = nullptr;
};

}  // namespace vramp::detail
