// NVML's figures for a GPU's memory, which agree with CUDA's. These calls do not pass the gate.

#include <algorithm>

#include "agent/visible_memory.hpp"
#include "base/log.hpp"
#include "base/text.hpp"
#include "device/gpu_usage.hpp"
#include "interpose/hook.hpp"

namespace vramp::detail {
namespace {

constexpr int kNvmlUnknownError = 999;

struct NvmlMemoryV2 {
  unsigned version = 0;
  std::uint64_t total = 0;
  std::uint64_t reserved = 0;  // By the driver. The first version counts it as used.
  std::uint64_t free = 0;
  std::uint64_t used = 0;
};

void overwrite(NvmlMemory& memory, MemoryInfo told) {
  memory = {told.total, told.free, told.total - told.free};
}

void overwrite(NvmlMemoryV2& memory, MemoryInfo told) {
  // A cap or a budget is the program's to use in full.
  const std::uint64_t taken = told.total - told.free;
  const std::uint64_t reserved = told.total == memory.total ? std::min(memory.reserved, taken) : 0;
  memory = {memory.version, told.total, reserved, told.free, taken - reserved};
}

template <class Memory>
std::atomic<void*> nvml_memory_function{nullptr};

template <class Memory>
int hook_nvml_memory(void* gpu, Memory* memory) noexcept {
  const int result =
      reinterpret_cast<int (*)(void*, Memory*)>(nvml_memory_function<Memory>.load())(gpu, memory);
  if (result != 0) return result;
  try {
    open_memory_cap();
    const MemoryInfo told = visible_memory(uuid_of_nvml_device(gpu), {memory->free, memory->total});
    if (told.free != memory->free || told.total != memory->total) overwrite(*memory, told);
    return result;
  } catch (const std::exception& error) {
    log(text("cannot answer NVML's question about memory: {}", error.what()));
    return kNvmlUnknownError;
  }
}

template <class Memory>
void* in_place_of(void* function) {
  nvml_memory_function<Memory> = function;
  return reinterpret_cast<void*>(&hook_nvml_memory<Memory>);
}

}  // namespace

void* hooked_nvml_function(std::string_view name, void* function) {
  if (name == "nvmlDeviceGetMemoryInfo") return in_place_of<NvmlMemory>(function);
  if (name == "nvmlDeviceGetMemoryInfo_v2") return in_place_of<NvmlMemoryV2>(function);
  return function;
}

}  // namespace vramp::detail
