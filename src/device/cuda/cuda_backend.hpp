#pragma once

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

/// A descriptor for the piece of memory that `gpu` made, and that is mapped at `address`.
Descriptor export_mapped_piece(Backend& gpu, std::byte* address);

/// From now on, set_access() on `gpu` also opens the memory to the GPU with that ordinal.
void add_peer(Backend& gpu, int ordinal);
bool has_peer(Backend& gpu, int ordinal);

/// The ordinal of the calling thread's current context; 0 if it has none. `any` is any GPU.
std::size_t current_gpu_ordinal(Backend& any);

/// It starts no context. Throws Error (invalid_argument).
std::size_t gpu_ordinal_of_stream(Backend& any, void* stream);

}  // namespace vramp::detail
