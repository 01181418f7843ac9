// A program with no word of the pool. It takes as many MiB as its argument says, and exits with the result.
#include <cuda.h>

#include <cstdlib>

int main(int, char** arguments) {
  CUcontext context = nullptr;
  CUdeviceptr block = 0;
  void* pinned = nullptr;
  if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 100;
  if (cuMemAllocHost(&pinned, 1 << 20)) return 101;
  if (CUresult result = cuMemAlloc(&block, std::strtoull(arguments[1], nullptr, 10) << 20)) return result;
  return cuMemFree(block);
}
