// Copies from device to device. A plain one needs virtual memory to be open to the GPU that makes
// it, and a peer copy takes any memory.

#include "doubles/fake_state.hpp"

namespace fake_cuda {
namespace {

bool is_within_reach(CUdeviceptr address) {
  const auto* const found = mapping_around(address);
  return found == nullptr || !found->second.memory->is_virtual ||
         found->second.open_to.contains(current_gpu());
}

void add_copy(CUdeviceptr target, CUdeviceptr source, std::size_t bytes, CUstream stream) {
  add_step(stream, [=] {
    std::vector<char> between(bytes);
    read_device(between.data(), source, bytes);
    write_device(target, between.data(), bytes);
  });
}

void require_context_of(CUdeviceptr address, CUcontext context) {
  require(context != nullptr && mapping_around(address)->second.memory->gpu ==
                                    gpu_of(*reinterpret_cast<CUdevice*>(context)),
          "a peer copy names the contexts of the memory's GPUs");
}

}  // namespace
}  // namespace fake_cuda

using namespace fake_cuda;

CUresult cuMemcpyDtoDAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  return call(Needs::context, [&] {
    if (!is_within_reach(target) || !is_within_reach(source)) return CUDA_ERROR_INVALID_VALUE;
    add_copy(target, source, bytes, stream);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  if (target < kFirstAddress)
    return cuMemcpyDtoHAsync(reinterpret_cast<void*>(target), source, bytes, stream);
  if (source < kFirstAddress)
    return cuMemcpyHtoDAsync(target, reinterpret_cast<void*>(source), bytes, stream);
  return cuMemcpyDtoDAsync(target, source, bytes, stream);
}

CUresult cuMemcpy2DAsync(const CUDA_MEMCPY2D* copy, CUstream stream) {
  CUresult result = CUDA_SUCCESS;
  for (std::size_t row = 0; row < copy->Height && result == CUDA_SUCCESS; ++row) {
    result = cuMemcpyDtoDAsync(
        copy->dstDevice + ((copy->dstY + row) * copy->dstPitch) + copy->dstXInBytes,
        copy->srcDevice + ((copy->srcY + row) * copy->srcPitch) + copy->srcXInBytes,
        copy->WidthInBytes, stream);
  }
  return result;
}

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext targets_context, CUdeviceptr source,
                           CUcontext sources_context, size_t bytes, CUstream stream) {
  return call(Needs::context, [&] {
    require_context_of(target, targets_context);
    require_context_of(source, sources_context);
    add_copy(target, source, bytes, stream);
    return CUDA_SUCCESS;
  });
}

CUresult cuMemcpy3DPeerAsync(const CUDA_MEMCPY3D_PEER* copy, CUstream stream) {
  require(copy->Depth == 1 && copy->srcHeight >= copy->srcY + copy->Height &&
              copy->dstHeight >= copy->dstY + copy->Height,
          "the fake copies one layer, which holds all its rows");
  CUresult result = CUDA_SUCCESS;
  for (std::size_t row = 0; row < copy->Height && result == CUDA_SUCCESS; ++row) {
    result = cuMemcpyPeerAsync(
        copy->dstDevice + ((copy->dstY + row) * copy->dstPitch) + copy->dstXInBytes,
        copy->dstContext,
        copy->srcDevice + ((copy->srcY + row) * copy->srcPitch) + copy->srcXInBytes,
        copy->srcContext, copy->WidthInBytes, stream);
  }
  return result;
}

CUresult cuMemcpy(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  const CUresult result = cuMemcpyAsync(target, source, bytes, nullptr);
  return result == CUDA_SUCCESS ? cuStreamSynchronize(nullptr) : result;
}

CUresult cuMemcpyHtoD(CUdeviceptr target, const void* source, size_t bytes) {
  return cuMemcpy(target, reinterpret_cast<CUdeviceptr>(source), bytes);
}

CUresult cuMemcpyDtoH(void* target, CUdeviceptr source, size_t bytes) {
  return cuMemcpy(reinterpret_cast<CUdeviceptr>(target), source, bytes);
}

CUresult cuMemcpyDtoD(CUdeviceptr target, CUdeviceptr source, size_t bytes) {
  return cuMemcpyDtoDAsync(target, source, bytes, nullptr);
}

CUresult cuMemcpyPeer(CUdeviceptr target, CUcontext targets_context, CUdeviceptr source,
                      CUcontext sources_context, size_t bytes) {
  return cuMemcpyPeerAsync(target, targets_context, source, sources_context, bytes, nullptr);
}
