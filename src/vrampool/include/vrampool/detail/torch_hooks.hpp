// What PyTorch's allocator needs of the pools. The two sides are built by different compilers at different
// times, so only plain types cross. A call that fails throws std::exception, unless it says otherwise.
#pragma once

#include <cstddef>
#include <cstdint>

namespace vrampool {

struct TorchStream {
  void* handle;
  bool lasting;
  int8_t device = -1;  // or the current one
};

struct TorchBlock {
  void* start;  // null if there is none
  size_t size;
  int device;
  bool is_segment;
};

struct TorchAmount {
  uint64_t now, peak, ever;
};

struct TorchUsage {
  TorchAmount bytes, blocks;
  TorchAmount reach;          // PyTorch's bytes plus the pool's unused ones
  uint64_t growths, shrinks;  // of the whole pool
};

// In place of a device's number: the pinned pool.
constexpr int kPinnedPool = -1;

class TorchHooks {
 public:
  // Null if out of memory; then shortage() says why, on this thread. The size is not 0.
  virtual void* allocate(size_t size, int device, TorchStream stream) = 0;
  // Gives up where that would wait for other streams, or ask the libraries for memory.
  virtual void* allocate_at_once(size_t size, int device, TorchStream stream) = 0;
  // The stream matters only if it is capturing.
  virtual void* allocate_pinned(size_t size, TorchStream stream) = 0;
  // As allocate(), but in no region.
  virtual void* allocate_for_process(size_t size, int device, TorchStream stream) = 0;
  virtual const char* shortage() = 0;
  // How many threads and tasks are in one. Read it atomically.
  virtual const int* visits_to_regions() = 0;
  virtual bool is_in_region() = 0;
  // For a private pool. Like cudaMalloc's memory, a segment belongs to no stream. Null if out of memory.
  virtual void* allocate_segment(size_t size, int device) = 0;
  virtual void free_segment(void* segment, int device) noexcept = 0;
  // Both are false if the block is not the pool's, or is a segment: its first tensor has the same address.
  virtual bool free(void* block) noexcept = 0;
  virtual bool record_stream(void* address, bool may_be_inside, TorchStream stream) = 0;
  // For any address in a pinned block of the pool. `block` is its start, if PyTorch allocated it.
  virtual bool record_pinned(void* block, void* address, TorchStream stream) = 0;
  virtual TorchBlock block_at(void* address, bool may_be_inside) = 0;
  virtual void for_each_block(void (*visit)(void* context, TorchBlock block), void* context) = 0;

  virtual TorchUsage usage(int device) = 0;
  // Returns the usage as it was just before.
  virtual TorchUsage reset_peaks(int device) = 0;
  // Of PyTorch's own bytes. SIZE_MAX lifts it.
  virtual void set_limit(int device, size_t bytes) = 0;
  // Of the whole pool.
  virtual bool is_limited(int device) = 0;
  virtual size_t capacity(int device) = 0;
  // The most that one more block could have.
  virtual size_t headroom(int device) = 0;
  virtual void trim() = 0;
  // The most that trim() would gain if it waited for longer.
  virtual size_t pending_above_floor(int device) = 0;
  // Gives back what has finished, and waits for nothing.
  virtual void trim_finished(int device) = 0;
  virtual void trim_pinned() = 0;
  // To be emptied under pressure. `empty` must not throw.
  virtual void add_cache(void (*empty)()) = 0;

  // Whether cudaFree would return at once.
  virtual bool is_idle(int device) = 0;
  virtual bool capture_is_open() = 0;
  virtual void notice_capture(TorchStream stream, int device) = 0;

 protected:
  ~TorchHooks() = default;
};

}  // namespace vrampool
