// What the cases do with the driver, which is a real one or the stand-in.
#pragma once

#include <cuda.h>

#include "../cases.hpp"

constexpr uint64_t kAWhile = 200'000'000;  // nanoseconds

constexpr char kLateWrite[] = R"(
.version 7.0
.target sm_75
.address_size 64
.visible .entry late_write(.param .u64 word, .param .u64 value, .param .u64 nanoseconds) {
  .reg .u64 at, written, wait, start, now;
  .reg .pred is_early;
  ld.param.u64 at, [word];
  ld.param.u64 written, [value];
  ld.param.u64 wait, [nanoseconds];
  mov.u64 start, %globaltimer;
again:
  mov.u64 now, %globaltimer;
  sub.u64 now, now, start;
  setp.lt.u64 is_early, now, wait;
  @is_early bra again;
  st.u32 [at], written;
  ret;
})";

inline CUcontext enter_primary() {
  CUcontext context = nullptr;
  SUCCEEDS(cuDevicePrimaryCtxRetain(&context, 0));
  SUCCEEDS(cuCtxSetCurrent(context));
  return context;
}

// Of the current context.
struct Kernel {
  Kernel() {
    CUmodule module = nullptr;
    SUCCEEDS(cuModuleLoadData(&module, kLateWrite));
    SUCCEEDS(cuModuleGetFunction(&function, module, "late_write"));
  }
  CUresult launch(CUdeviceptr word, uint64_t value, CUstream stream, uint64_t delay = 0) const {
    uint64_t no_gate = 0;
    void* parameters[] = {&word, &value, &delay, &no_gate};
    return cuLaunchKernel(function, 1, 1, 1, 1, 1, 1, 0, stream, parameters, nullptr);
  }
  void write(CUdeviceptr word, uint64_t value, CUstream stream, uint64_t delay = 0) const {
    SUCCEEDS(launch(word, value, stream, delay));
  }
  CUfunction function = nullptr;
};

inline uint32_t* pinned_word() {
  uint32_t* word = nullptr;
  SUCCEEDS(cuMemHostAlloc(reinterpret_cast<void**>(&word), 4, CU_MEMHOSTALLOC_DEVICEMAP));
  return &(*word = 0);
}

inline CUstream new_stream() {
  CUstream stream = nullptr;
  SUCCEEDS(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
  return stream;
}

inline CUdeviceptr plain_block(size_t size) {
  CUdeviceptr start = 0;
  SUCCEEDS(cuMemAlloc(&start, size));
  return start;
}

inline CUdeviceptr ordered_block(size_t size, CUstream stream) {
  CUdeviceptr start = 0;
  SUCCEEDS(cuMemAllocAsync(&start, size, stream));
  return start;
}

inline CUdeviceptr pool_block(size_t size, CUstream stream = nullptr) {
  void* start = nullptr;
  SUCCEEDS(vrampool_allocate(&start, size, VRAMPOOL_DEVICE, 0, stream, 0, 0));
  return reinterpret_cast<CUdeviceptr>(start);
}

inline void free_pool_block(CUdeviceptr start, CUstream stream = nullptr) {
  SUCCEEDS(vrampool_free(reinterpret_cast<void*>(start), stream, 0));
}

inline uint32_t word_at(CUdeviceptr address, CUstream stream = nullptr) {
  uint32_t word = 0;
  SUCCEEDS(cuMemcpyAsync(reinterpret_cast<CUdeviceptr>(&word), address, sizeof word, stream));
  SUCCEEDS(cuStreamSynchronize(stream));
  return word;
}
