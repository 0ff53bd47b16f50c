// A library that calls the driver while it is being loaded, and so with the loader's lock.

#include <cuda.h>

namespace {

[[gnu::constructor]] void wait_for_the_gpu() { cuCtxSynchronize(); }

}  // namespace
