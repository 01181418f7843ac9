// Which requests PyTorch wants in a private pool: those of a graph's capture, and of a MemPool.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <mutex>
#include <optional>

#include "conversions.hpp"

namespace vrampool {

class TorchRoutes {
 public:
  using Filter = std::function<bool(cudaStream_t)>;

  explicit TorchRoutes(TorchHooks& hooks) : hooks_(hooks) {}

  bool any() const { return any_.load(std::memory_order_relaxed); }

  // A MemPool's filter takes the current stream at once. A graph's does only when its capture has begun,
  // which is next, so this is the last moment to stop the pool from fencing.
  void begin(c10::DeviceIndex device, c10::MempoolId_t pool, const Filter& filter) {
    TorchStream stream = for_pool(c10::cuda::getCurrentCUDAStream(device));
    bool is_capture = stream.handle && !filter(static_cast<cudaStream_t>(stream.handle));
    if (is_capture) hooks_.announce_capture(stream, device);
    std::lock_guard lock(mutex_);
    routes_.push_back({device, pool, filter, is_capture ? stream : TorchStream{}, false});
    any_ = true;
  }

  void end(c10::DeviceIndex device, c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    auto route =
        std::ranges::find_if(routes_, [&](const Route& r) { return r.device == device && r.pool == pool; });
    if (route == routes_.end()) return;
    if (route->capturing.handle) hooks_.withdraw_capture(route->capturing.handle);
    routes_.erase(route);
    any_ = !routes_.empty();
  }

  bool leads_to(c10::DeviceIndex device, c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    return std::ranges::any_of(routes_, [&](const Route& r) { return r.device == device && r.pool == pool; });
  }

  // The newest route wins, as in the native allocator.
  std::optional<c10::MempoolId_t> pool_for(c10::DeviceIndex device, cudaStream_t stream) {
    std::lock_guard lock(mutex_);
    for (auto next = routes_.rbegin(); next != routes_.rend(); ++next) {
      Route& route = *next;
      if (route.device != device || !route.filter(stream)) continue;
      // Better from the capturing thread now, than from whichever thread first frees a block.
      if (route.capturing.handle && !std::exchange(route.noticed, true))
        hooks_.notice_capture(route.capturing, device);
      return route.pool;
    }
    return std::nullopt;
  }

 private:
  struct Route {
    c10::DeviceIndex device;
    c10::MempoolId_t pool;
    Filter filter;
    TorchStream capturing;
    bool noticed;
  };

  TorchHooks& hooks_;
  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::vector<Route> routes_;
};

}  // namespace vrampool
