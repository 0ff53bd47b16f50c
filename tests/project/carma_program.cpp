// Written as for CARMA. The parent registers memory and an event, and the child opens them with the
// driver's own calls. Then the parent dies while the child waits.

#include <unistd.h>
#include <vramp/compat/carma_ipcs.h>

#include <cerrno>
#include <csignal>
#include <cstdio>

int main() {
  const bool is_child = fork() == 0;
  CUcontext context = nullptr;
  cuInit(0);
  cuDevicePrimaryCtxRetain(&context, 0);
  cuCtxPushCurrent(context);
  CarmaIPCS ipcs;
  CUdeviceptr memory = 0;
  CUevent event = nullptr;
  if (!is_child) {
    cuMemAlloc(&memory, 16);
    cuEventCreate(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    cuMemsetD8Async(memory, 42, 16, nullptr);
    cuEventRecord(event, nullptr);
    cuEventSynchronize(event);
    ipcs.register_cudptr(1, memory);
    ipcs.register_cuevent(1, event);
    ipcs.alloc_transfer_shm(1, 1, true);
    ipcs.init_barrier(1, 2);
    ipcs.wait_barrier(1);
    ipcs.wait_barrier(1);
    raise(SIGKILL);
  }
  while (ipcs.wait_barrier(1) == 1 && errno == EINVAL) usleep(1000);
  CUipcMemHandle memory_handle{};
  CUipcEventHandle event_handle{};
  char byte = 0;
  const bool failed = ipcs.get_memHandle(1, &memory_handle) != 0 ||
                      ipcs.get_eventHandle(1, &event_handle) != 0 ||
                      cuIpcOpenMemHandle(&memory, memory_handle,
                                         CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS) != CUDA_SUCCESS ||
                      cuIpcOpenEventHandle(&event, event_handle) != CUDA_SUCCESS ||
                      cuStreamWaitEvent(nullptr, event, 0) != CUDA_SUCCESS ||
                      cuMemcpyDtoHAsync(&byte, memory, 1, nullptr) != CUDA_SUCCESS ||
                      cuStreamSynchronize(nullptr) != CUDA_SUCCESS ||
                      ipcs.map_transfer_shm(1) != 0 || ipcs.wait_barrier(1) != 0;
  const bool barrier_ends = ipcs.wait_barrier(1) == 1 && errno == EOWNERDEAD;
  const bool board_ends = ipcs.read_transfer_shm(1, &byte, 1) == 1 && errno == EOWNERDEAD;
  std::printf("%d %s\n", byte,
              !failed && barrier_ends && board_ends ? "ok" : CarmaIPCS::last_error());
}
