#pragma once

#include <cuda.h>

#include <memory>
#include <string>
#include <vector>

#include "device/backend.hpp"
#include "device/no_gpu.hpp"

namespace vramp::detail {

struct CudaSurvey {
  std::vector<std::unique_ptr<Backend>> backends;  ///< By ordinal.
  int driver_version = 0;
  NoGpu absence;  ///< If there are none.
};

/// Starts the driver. Throws Error (forked, device_failure); a machine without a GPU is no error.
CudaSurvey survey_cuda();

class Context;
Context& context_of(Backend& gpu);

/// Those with which vramp makes memory on `gpu`.
const CUmemAllocationProp& allocation_properties(Backend& gpu);

void map_by_handle(Context& context, std::span<std::byte> range,
                   CUmemGenericAllocationHandle handle);
Descriptor export_by_handle(Context& context, CUmemGenericAllocationHandle handle);
CUmemGenericAllocationHandle import_as_handle(Context& context, int fd);

/// From now on, set_access() on `gpu` also opens the memory to the GPU with that ordinal.
void add_peer(Backend& gpu, int ordinal);
bool has_peer(Backend& gpu, int ordinal);

/// The ordinal of the calling thread's current context; 0 if it has none. `any` is any GPU.
std::size_t current_gpu_ordinal(Backend& any);

/// It starts no context. Throws Error (invalid_argument).
std::size_t gpu_ordinal_of_stream(Backend& any, void* stream);

}  // namespace vramp::detail
