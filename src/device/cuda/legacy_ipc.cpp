#include "device/legacy_ipc.hpp"

#include "base/text.hpp"
#include "device/cuda/cuda_backend.hpp"
#include "device/cuda/driver.hpp"
#include "device/cuda/program_events.hpp"
#include "device/cuda/shared_blocks.hpp"
#include "device/locate.hpp"
#include "vramp/error.hpp"

namespace vramp::detail {

LegacyExport export_legacy_memory(const void* address) {
  Device* const gpu = locate(address).gpu;
  const std::string subject = text("{}", address);
  if (gpu == nullptr) {
    throw Error(Errc::invalid_argument, subject, text("{} is not in a GPU's memory", subject),
                "Host memory cannot be shared afterwards. Create a shared buffer, and use that.");
  }
  if (const auto block = program_block_around(device_pointer(address));
      block && block->kind == ProgramBlock::Kind::plain) {
    const CUipcMemHandle handle = handle_for(*block);
    const std::size_t offset = device_pointer(address) - block->start();
    return {gpu, std::string(handle.reserved, sizeof handle.reserved), offset,
            block->bytes.size() - offset};
  }
  Context& context = context_of(gpu->backend());
  CUdeviceptr start = 0;
  std::size_t bytes = 0;
  context.call("find the allocation", &Driver::cuMemGetAddressRange, &start, &bytes,
               device_pointer(address));
  CUipcMemHandle handle{};
  const CUresult result = context.attempt(&Driver::cuIpcGetMemHandle, &handle, start);
  if (result == CUDA_ERROR_INVALID_VALUE || result == CUDA_ERROR_NOT_SUPPORTED) {
    throw Error(
        Errc::refused, subject,
        text("{} is not from cudaMalloc, so it cannot have a legacy IPC handle", subject),
        "That is so for vramp's regions and pools, cudaMallocAsync and expandable segments. "
        "Create a shared buffer, and use that.");
  }
  context.check(result, "make a legacy IPC handle");
  const std::size_t offset = device_pointer(address) - start;
  return {gpu, std::string(handle.reserved, sizeof handle.reserved), offset, bytes - offset};
}

std::string export_legacy_event(void* event) {
  CUipcEventHandle handle{};
  if (const auto kept = find_program_event(static_cast<CUevent>(event))) {
    handle = handle_for(*kept);
  } else {
    context_of(Device::open("cuda").backend())
        .call("share the event, which needs CU_EVENT_INTERPROCESS,", &Driver::cuIpcGetEventHandle,
              &handle, static_cast<CUevent>(event));
  }
  return {handle.reserved, sizeof handle.reserved};
}

LegacyMapping::LegacyMapping(Device& gpu, const std::string& handle) : gpu_(gpu) {
  CUipcMemHandle native{};
  handle.copy(native.reserved, sizeof native.reserved);
  if (is_vramps_handle(native)) {
    const auto mapped = map_shared_block(native, gpu);
    if (const auto* refusal = std::get_if<CUresult>(&mapped))
      context_of(gpu.backend()).check(*refusal, "open another process's memory");
    start_ = std::get<ProgramBlock>(mapped).bytes.data();
    region_ = std::get<ProgramBlock>(mapped).region;
    return;
  }
  CUdeviceptr start = 0;
  context_of(gpu.backend())
      .call("open another process's memory", &Driver::cuIpcOpenMemHandle, &start, native,
            CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
  start_ = reinterpret_cast<std::byte*>(start);
}

LegacyMapping::~LegacyMapping() {
  gpu_.backend().drain();
  if (region_.empty()) {
    context_of(gpu_.backend()).release(&Driver::cuIpcCloseMemHandle, device_pointer(start_));
  } else {
    unmap_shared_block(gpu_, region_);
  }
}

}  // namespace vramp::detail
