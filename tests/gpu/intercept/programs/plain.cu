// A library that knows nothing of any pool. Each function returns the runtime's result code.
#include <cuda_runtime.h>

#include <cstddef>

namespace {

__global__ void set_all(float* values, size_t count, float value) {
  size_t stride = size_t{gridDim.x} * blockDim.x;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += stride) values[i] = value;
}

// Makes the call before it no tail call, which would leave this library off the stack.
int code_of(cudaError_t result) { return result ? result : cudaPeekAtLastError(); }

}  // namespace

extern "C" {

int take(void** block, size_t bytes) { return code_of(cudaMalloc(block, bytes)); }
int take_in_order(void** block, size_t bytes) { return code_of(cudaMallocAsync(block, bytes, nullptr)); }
int drop(void* block) { return cudaFree(block); }
int drop_in_order(void* block) { return cudaFreeAsync(block, nullptr); }
int reset() { return cudaDeviceReset(); }

int fill(float* values, size_t bytes, float value) {
  set_all<<<256, 256>>>(values, bytes / sizeof(float), value);
  return cudaGetLastError();
}

int read_last(const char* block, size_t bytes, float* last) {
  return cudaMemcpy(last, block + bytes - sizeof(float), sizeof(float), cudaMemcpyDeviceToHost);
}

}  // extern "C"
