// PyTorch's pin_memory, on the pinned pool. Its own host allocator keeps the tensors from before install().
#pragma once

#include <ATen/core/CachingHostAllocator.h>

#include "conversions.hpp"
#include "forwarding.hpp"
#include "routes.hpp"

namespace vrampool {

class PinnedAllocator final : public at::HostAllocator {
 public:
  PinnedAllocator(HostAllocator& native, TorchHooks& hooks, const TorchRoutes& routes)
      : native_(native), routes_(routes) {
    hooks_ = &hooks;
  }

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
    return hooks_->record_pinned(context, address, for_pool(c10::cuda::CUDAStream(stream))) ||
           native_.record_event(address, context, stream);
  }

  // The pool itself keeps what a graph has seen. But a graph may be older than install(), or share its pool
  // with one that is.
  void begin_allocate_to_pool(c10::MempoolId_t pool, std::function<bool(c10::Stream)> filter) override {
    native_.begin_allocate_to_pool(pool, std::move(filter));
  }
  void end_allocate_to_pool(c10::MempoolId_t pool) override { native_.end_allocate_to_pool(pool); }
  void release_pool(c10::MempoolId_t pool) override { native_.release_pool(pool); }

  void empty_cache() override {
    drain();
    hooks_->trim_pinned();
  }

  at::HostStats get_stats() override {
    at::HostStats stats = native_.get_stats();
    TorchUsage usage = hooks_->usage(kPinnedPool);
    std::lock_guard lock(mutex_);
    add(stats.active_requests, usage.blocks, at_reset_.blocks);
    add(stats.allocations, usage.blocks, at_reset_.blocks);
    add(stats.active_bytes, usage.bytes, at_reset_.bytes);
    add(stats.allocated_bytes, usage.reach, at_reset_.reach);
    stats.num_host_alloc += usage.growths - at_reset_.growths;
    stats.num_host_free += usage.shrinks - at_reset_.shrinks;
    return stats;
  }

  void reset_accumulated_stats() override {
    native_.reset_accumulated_stats();
    std::lock_guard lock(mutex_);
    at_reset_ = hooks_->usage(kPinnedPool);
  }

  void reset_peak_stats() override {
    native_.reset_peak_stats();
    hooks_->reset_peaks(kPinnedPool);
  }

#ifdef HAS_record_history
  void record_history(bool on, caching::CreateContextFn, size_t, caching::RecordContext, bool) override {
    if (on) TORCH_WARN("Snapshots leave out vrampool's pinned memory. vrampool.record() covers it");
  }
#endif

  size_t outside() { return native_.get_stats().allocated_bytes.current; }
  void drain() { native_.empty_cache(); }

 private:
  // The native allocator's part only shrinks, so its own peak came before the pool's.
  static void add(c10::CachingAllocator::Stat& stat, TorchAmount amount, TorchAmount at_reset) {
    stat.peak = std::max(stat.peak, stat.current + static_cast<int64_t>(amount.peak));
    stat.current += static_cast<int64_t>(amount.now);
    stat.allocated += static_cast<int64_t>(amount.ever - at_reset.ever);
    stat.freed += static_cast<int64_t>(amount.ever - amount.now - (at_reset.ever - at_reset.now));
  }

  static inline TorchHooks* hooks_;  // a deleter is a plain function
  HostAllocator& native_;
  const TorchRoutes& routes_;
  std::mutex mutex_;
  TorchUsage at_reset_{};
};

}  // namespace vrampool
