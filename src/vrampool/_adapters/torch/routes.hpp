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

  void begin(c10::DeviceIndex device, c10::MempoolId_t pool, const Filter& filter) {
    std::lock_guard lock(mutex_);
    routes_.push_back({device, pool, filter});
    any_ = true;
  }

  void end(c10::DeviceIndex device, c10::MempoolId_t pool) {
    std::lock_guard lock(mutex_);
    auto route =
        std::ranges::find_if(routes_, [&](const Route& r) { return r.device == device && r.pool == pool; });
    if (route == routes_.end()) return;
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
      // Segments are asked for with no stream, so without the watch the pool would not know of the capture.
      if (!std::exchange(route.noticed, true)) hooks_.notice_capture({stream, false, -1}, device);
      return route.pool;
    }
    return std::nullopt;
  }

 private:
  struct Route {
    c10::DeviceIndex device;
    c10::MempoolId_t pool;
    Filter filter;
    bool noticed = false;
  };

  TorchHooks& hooks_;
  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::vector<Route> routes_;
};

}  // namespace vrampool
