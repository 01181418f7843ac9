// PyTorch's pin_memory, on the pinned pool.
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "conversions.hpp"
#include "routes.hpp"

namespace vrampool {

class PinnedAllocator final : public at::HostAllocator {
 public:
  PinnedAllocator(TorchHooks& hooks, const TorchRoutes& routes) : routes_(routes) { hooks_ = &hooks; }

  c10::DataPtr allocate(size_t size) override {
    // Asking for the current stream can create a context, so it is asked only when a capture may be open.
    TorchStream stream =
        routes_.any() ? for_pool(c10::cuda::getCurrentCUDAStream()) : TorchStream{nullptr, true};
    void* block = size ? hooks_->allocate_pinned(size, stream) : nullptr;
    TORCH_CHECK_WITH(OutOfMemoryError, block || !size, "Pinned host memory has run out. vrampool is ",
                     hooks_->shortage());
    return {block, block, [](void* freed) { hooks_->free(freed); }, c10::DeviceType::CPU};
  }

  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }

  bool record_event(void* address, void* context, c10::Stream stream) override {
    return hooks_->record_pinned(context, address, for_pool(c10::cuda::CUDAStream(stream)));
  }

  // The pool itself keeps what a graph has seen.
  void begin_allocate_to_pool(c10::MempoolId_t, std::function<bool(c10::Stream)>) override {}
  void end_allocate_to_pool(c10::MempoolId_t) override {}
  void release_pool(c10::MempoolId_t) override {}

  void empty_cache() override { hooks_->trim_pinned(); }

  at::HostStats get_stats() override {
    TorchUsage usage = hooks_->usage(kPinnedPool);
    at::HostStats stats;
    std::lock_guard lock(mutex_);
    add_to_stat(stats.active_requests, usage.blocks, at_reset_.blocks);
    add_to_stat(stats.allocations, usage.blocks, at_reset_.blocks);
    add_to_stat(stats.active_bytes, usage.bytes, at_reset_.bytes);
    add_to_stat(stats.allocated_bytes, usage.reach, {});
    return stats;
  }

  void reset_accumulated_stats() override {
    std::lock_guard lock(mutex_);
    at_reset_ = hooks_->usage(kPinnedPool);
  }

  void reset_peak_stats() override { hooks_->reset_peaks(kPinnedPool); }

 private:
  static inline TorchHooks* hooks_;  // a deleter is a plain function
  const TorchRoutes& routes_;
  std::mutex mutex_;
  TorchUsage at_reset_{};
};

}  // namespace vrampool
