/* A plain user of cuFile, built against NVIDIA's header and library. It copies the file argv[1] to
   argv[2] through the GPU, and exits with 0. With a third argument it leaves I/O in flight. */

#include <cufile.h>
#include <fcntl.h>

static CUfileHandle_t registered(const char* path, int flags) {
  CUfileDescr_t description = {CU_FILE_HANDLE_TYPE_OPAQUE_FD, {open(path, flags, 0600)}, NULL};
  CUfileHandle_t handle = NULL;
  cuFileHandleRegister(&handle, &description);
  return handle;
}

int main(int argc, char** argv) {
  enum { kBytes = 64 << 20, kEntries = 64 };
  static size_t size = kBytes;
  static off_t zero = 0;
  static ssize_t count = 0;
  CUcontext context = NULL;
  CUdeviceptr memory = 0;
  CUstream stream = NULL;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxPushCurrent(context) ||
      cuMemAlloc(&memory, kBytes) || cuStreamCreate(&stream, 0) || cuFileDriverOpen().err)
    return 1;
  CUfileHandle_t source = registered(argv[1], O_RDONLY);
  CUfileHandle_t target = registered(argv[2], O_WRONLY | O_CREAT);

  /* The write's size is what the read will have given. */
  if (cuFileReadAsync(source, (void*)memory, &size, &zero, &zero, &count, stream).err ||
      cuFileWriteAsync(target, (void*)memory, (size_t*)&count, &zero, &zero, &count, stream).err)
    return 2;
  if (argc > 3) {
    CUfileBatchHandle_t batch = NULL;
    CUfileIOParams_t entry = {
        CUFILE_BATCH, {{(void*)memory, 0, 0, kBytes}}, source, CUFILE_READ, NULL};
    cuFileBatchIOSetUp(&batch, kEntries);
    for (int i = 0; i < kEntries; ++i) cuFileBatchIOSubmit(batch, 1, &entry, 0);
    return 0;
  }
  return cuStreamSynchronize(stream) || count <= 0 || cuFileDriverClose().err ? 3 : 0;
}
