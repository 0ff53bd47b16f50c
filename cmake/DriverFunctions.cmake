# Sets `functions` to the symbols of the driver that the preload library defines, so that a program
# which is linked with -lcuda passes the gate.

# Every version of every function in the cuda.h of this build, which is of CUDA 13.0 or later.
execute_process(
  COMMAND "${CMAKE_CXX_COMPILER}" -E -P -x c++ -D__CUDA_API_VERSION_INTERNAL "${VRAMP_CUDA_INCLUDE_DIR}/cuda.h"
  OUTPUT_VARIABLE declarations COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "CUresult[ \n]+cu[A-Z][A-Za-z0-9_]*" functions "${declarations}")
list(TRANSFORM functions REPLACE "CUresult[ \n]+" "")

# What CUDA has added since, up to 13.5. tests/project/test_hooks.py checks that none is missing.
list(APPEND functions
  cuCheckpointOperationComplete cuCoredumpDeregisterCompleteCallback
  cuCoredumpDeregisterStartCallback cuCoredumpRegisterCompleteCallback
  cuCoredumpRegisterStartCallback cuDevSmResourceSplit cuDeviceGetCliqueCount cuDeviceGetCliqueInfo
  cuDeviceGetFabricClusterUuid cuFabricCpyBatchAsync cuFabricCpyBatchAsync_ptsz cuFuncGetParamCount
  cuGraphAddNode_v3 cuGraphExecGetId cuGraphGetId cuGraphNodeGetContainingGraph
  cuGraphNodeGetLocalId cuGraphNodeGetParams cuGraphNodeGetToolsId cuGraphNodeSetParams_v2
  cuKernelGetParamCount cuLaunchHostFunc_v2 cuLaunchHostFunc_v2_ptsz cuLogicalEndpointAddDevice
  cuLogicalEndpointBindAddr cuLogicalEndpointBindMem cuLogicalEndpointCreate
  cuLogicalEndpointDestroy cuLogicalEndpointExport cuLogicalEndpointGetLimits
  cuLogicalEndpointIdRelease cuLogicalEndpointIdReserve cuLogicalEndpointImport
  cuLogicalEndpointQuery cuLogicalEndpointUnbind cuMemGetLocationInfo cuMemcpy3DWithAttributesAsync
  cuMemcpy3DWithAttributesAsync_ptsz cuMemcpyWithAttributesAsync cuMemcpyWithAttributesAsync_ptsz
  cuMulticastBindAddr_v2 cuMulticastBindMem_v2 cuStreamBeginCaptureToCig
  cuStreamBeginCaptureToCig_ptsz cuStreamBeginRecaptureToGraph cuStreamBeginRecaptureToGraph_ptsz
  cuStreamEndCaptureToCig cuStreamEndCaptureToCig_ptsz cuStreamGetDevResource
  cuStreamGetDevResource_ptsz cuTensorMapSetAllocationClass)

# Those of the headers for graphics and profiling, which need other libraries' headers.
list(APPEND functions
  cuEGLStreamConsumerAcquireFrame cuEGLStreamConsumerConnect cuEGLStreamConsumerConnectWithFlags
  cuEGLStreamConsumerDisconnect cuEGLStreamConsumerReleaseFrame cuEGLStreamProducerConnect
  cuEGLStreamProducerDisconnect cuEGLStreamProducerPresentFrame cuEGLStreamProducerReturnFrame
  cuEventCreateFromEGLSync cuGLGetDevices_v2 cuGraphicsEGLRegisterImage cuGraphicsGLRegisterBuffer
  cuGraphicsGLRegisterImage cuGraphicsResourceGetMappedEglFrame cuGraphicsVDPAURegisterOutputSurface
  cuGraphicsVDPAURegisterVideoSurface cuProfilerStart cuProfilerStop cuVDPAUGetDevice)
list(REMOVE_DUPLICATES functions)
