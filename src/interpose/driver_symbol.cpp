#include "interpose/driver_symbol.hpp"

#include <array>

namespace vramp::detail {
namespace {

struct LaterVersion {
  std::string_view symbol;
  int since;  // The version of CUDA that brought it.
};

// Those of the functions that have hooks, each function's in order.
constexpr std::array kLaterVersions{
    LaterVersion{"cuArray3DCreate_v2", 3020},
    LaterVersion{"cuArrayCreate_v2", 3020},
    LaterVersion{"cuCtxCreate_v2", 3020},
    LaterVersion{"cuCtxCreate_v3", 11040},
    LaterVersion{"cuCtxCreate_v4", 12050},
    LaterVersion{"cuCtxDestroy_v2", 4000},
    LaterVersion{"cuCtxGetDevice_v2", 13000},
    LaterVersion{"cuCtxPopCurrent_v2", 4000},
    LaterVersion{"cuCtxPushCurrent_v2", 4000},
    LaterVersion{"cuCtxSynchronize_v2", 13000},
    LaterVersion{"cuDeviceGetUuid_v2", 11040},
    LaterVersion{"cuDevicePrimaryCtxReset_v2", 11000},
    LaterVersion{"cuDeviceTotalMem_v2", 3020},
    LaterVersion{"cuEventDestroy_v2", 4000},
    LaterVersion{"cuGetProcAddress_v2", 12000},
    LaterVersion{"cuGraphAddNode_v2", 12030},
    LaterVersion{"cuGraphAddNode_v3", 13040},
    LaterVersion{"cuGraphNodeSetParams_v2", 13040},
    LaterVersion{"cuIpcOpenMemHandle_v2", 11000},
    LaterVersion{"cuMemAllocPitch_v2", 3020},
    LaterVersion{"cuMemAlloc_v2", 3020},
    LaterVersion{"cuMemFree_v2", 3020},
    LaterVersion{"cuMemGetAddressRange_v2", 3020},
    LaterVersion{"cuMemGetInfo_v2", 3020},
    LaterVersion{"cuMemcpy2DAsync_v2", 3020},
    LaterVersion{"cuMemcpy2DUnaligned_v2", 3020},
    LaterVersion{"cuMemcpy2D_v2", 3020},
    LaterVersion{"cuMemcpy3DAsync_v2", 3020},
    LaterVersion{"cuMemcpy3D_v2", 3020},
    LaterVersion{"cuMemcpyDtoDAsync_v2", 3020},
    LaterVersion{"cuMemcpyDtoD_v2", 3020},
    LaterVersion{"cuMemcpyDtoHAsync_v2", 3020},
    LaterVersion{"cuMemcpyDtoH_v2", 3020},
    LaterVersion{"cuMemcpyHtoDAsync_v2", 3020},
    LaterVersion{"cuMemcpyHtoD_v2", 3020},
    LaterVersion{"cuMulticastBindAddr_v2", 13010},
    LaterVersion{"cuMulticastBindMem_v2", 13010},
    LaterVersion{"cuStreamBeginCapture_v2", 10010},
    LaterVersion{"cuStreamDestroy_v2", 4000},
};

}  // namespace

DriverSymbol DriverSymbol::named(std::string_view symbol) {
  const bool is_per_thread = symbol.ends_with("_ptsz") || symbol.ends_with("_ptds");
  return {std::string(is_per_thread ? symbol.substr(0, symbol.rfind('_')) : symbol), is_per_thread};
}

DriverSymbol DriverSymbol::chosen_for(std::string_view name, int cuda_version) {
  std::string_view chosen = name;
  for (const auto& [symbol, since] : kLaterVersions) {
    if (without_version(symbol) == name && since <= cuda_version) chosen = symbol;
  }
  return {std::string(chosen)};
}

}  // namespace vramp::detail
