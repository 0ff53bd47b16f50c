#pragma once

namespace vramp::detail {

/// Something that a program uses, and that would not survive a suspension.
struct Obstacle {
  const char* what = nullptr;  ///< It follows "uses".
  const char* remedy = "";

  /// Whether it is safe while the context stays. vramp then moves none of the memory concerned.
  bool allows_keep_context = false;
};

inline constexpr Obstacle kManagedMemory{"managed memory", "", true};
inline constexpr Obstacle kLegacyHandle{
    "a legacy CUDA IPC handle of the driver's",
    "Start both ends with `vramp run`, and leave out --legacy-ipc.", true};
inline constexpr Obstacle kSharedEvent{
    "a CUDA event that it shares by a handle of the driver's",
    "Start both ends with `vramp run`, and have the exporter make the event after its first "
    "cudaIpcGetMemHandle.",
    true};
inline constexpr Obstacle kImportedMemory{
    "memory that it imported from outside `vramp run`, or after its exporter had freed it",
    "Start its exporter with `vramp run` too.", true};
inline constexpr Obstacle kExportedMemory{
    "memory with an exported descriptor that no process under `vramp run` has imported",
    "Start its importer with `vramp run` too.", true};
inline constexpr Obstacle kFabricMemory{"memory that it shares by a fabric handle",
                                        "For NCCL, set NCCL_CUMEM_ENABLE=0.", true};
inline constexpr Obstacle kSharedPool{"a memory pool that it shares with another process", "",
                                      true};
inline constexpr Obstacle kMulticast{"a multicast object", "For NCCL, set NCCL_NVLS_ENABLE=0.",
                                     true};
inline constexpr Obstacle kUnfollowedMemory{"shared memory that vramp cannot follow", "", true};
inline constexpr Obstacle kHostMemoryOfCpu{
    "host memory from cuMemCreate that its threads can touch", "", true};
// A rank's kernel waits for another's, which can run on the same GPU only by preempting it. The
// driver cannot preempt a context that it has restored, and ends it after 4 s.
inline constexpr Obstacle kRanksOnOneGpu{
    "NCCL with several ranks on one GPU",
    "If each rank has a GPU of its own, unset NCCL_MULTI_RANK_GPU_ENABLE.", true};
inline constexpr Obstacle kLentMemory{"memory that it lent to another device or library"};
inline constexpr Obstacle kBoundToMulticast{"memory that it bound to a multicast object by address",
                                            kMulticast.remedy};
inline constexpr Obstacle kGraphicsResource{"a resource of a graphics API"};
inline constexpr Obstacle kUnknownVersion{
    "a version of a driver's function that this release cannot follow"};
inline constexpr Obstacle kTooManyFunctions{"more of the driver's functions than vramp can follow"};

}  // namespace vramp::detail
