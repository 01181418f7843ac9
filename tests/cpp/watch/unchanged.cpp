// A program with no word of the pool. It takes as many MiB as each argument says, and exits with the result.
#include <cuda.h>

#include <cstdlib>

int main(int, char** arguments) {
  CUcontext context = nullptr;
  CUdeviceptr block = 0;
  void* pinned = nullptr;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 100;
  if (cuMemAllocHost(&pinned, 1 << 20)) return 101;
  while (*++arguments) {
    size_t size = std::strtoull(*arguments, nullptr, 10) << 20;
    if (CUresult result = cuMemAlloc(&block, size)) return result;
    if (cuMemsetD8Async(block, 0, size, nullptr)) return 102;
  }
  return cuMemFree(block);
}
