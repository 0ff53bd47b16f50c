#pragma once

#include <cuda.h>

#include <cstddef>
#include <memory>

// NOLINTBEGIN(readability-identifier-naming): the names are CARMA's.

/// CARMA's class, over vramp's named objects. Each kind has its own ids, among one user's
/// processes.
///
/// A call gives 0; 1 with errno set; or -2 for a CUDA error, whose reason also goes to stderr.
/// errno is EEXIST for an id that is taken, EINVAL for one that is absent, EMSGSIZE for what does
/// not fit, ECANCELED if another has freed what was waited for, and EOWNERDEAD if a peer has died.
///
/// An id goes when it is freed, or with the last process that has used it; a handle's goes with the
/// object that registered it. Thread-safe.
class CarmaIPCS {
 public:
  CarmaIPCS();
  CarmaIPCS(const CarmaIPCS&) = delete;
  CarmaIPCS& operator=(const CarmaIPCS&) = delete;
  ~CarmaIPCS();

  /// `dptr` is the start of an allocation of cuMemAlloc or cudaMalloc.
  int register_cudptr(unsigned int id, CUdeviceptr dptr);

  /// `event` has CU_EVENT_INTERPROCESS.
  int register_cuevent(unsigned int id, CUevent event);

  /// For cuIpcOpenMemHandle and cuIpcOpenEventHandle.
  int get_memHandle(unsigned int id, CUipcMemHandle* phandle);
  int get_eventHandle(unsigned int id, CUipcEventHandle* phandle);
  void free_memHandle(unsigned int id);
  void free_eventHandle(unsigned int id);

  /// Host memory, whose content each write replaces. With `isBoard` a read waits for a write that
  /// this object has not read yet; without, it gives what is there.
  int alloc_transfer_shm(unsigned int id, size_t bsize, bool isBoard = false);
  int get_size_transfer_shm(unsigned int id, size_t* bsize);
  int get_datasize_transfer_shm(unsigned int id, size_t* bsize);

  /// Pins it, which a copy with `gpuBuffer` also does.
  int map_transfer_shm(unsigned int id);

  /// `gpuBuffer` says that the caller's pointer is on a GPU.
  int write_transfer_shm(unsigned int id, const void* src, size_t bsize, bool gpuBuffer = false);
  int read_transfer_shm(unsigned int id, void* dst, size_t bsize, bool gpuBuffer = false);
  int unmap_transfer_shm(unsigned int id);
  void free_transfer_shm(unsigned int id);

  int init_barrier(unsigned int id, unsigned int value);
  int wait_barrier(unsigned int id);
  void free_barrier(unsigned int id);

  /// vramp's addition: the reason for this thread's last failure.
  static const char* last_error() noexcept;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

// NOLINTEND(readability-identifier-naming)
