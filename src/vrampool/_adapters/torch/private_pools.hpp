// Graph pools and MemPools. The native allocator keeps their books, and the pool supplies their segments.
//
// The native allocator asks for a segment under its mutex. The pool must not be asked there: it may take the
// GIL, or ask providers, who call the native allocator. So the request is thrown back to our caller, who
// fetches the segment with no lock held and calls again. Nothing has changed by then, as cudaMalloc may throw
// at the same point.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/util/ScopeExit.h>

#include <map>
#include <set>
#include <thread>

#include "forwarding.hpp"
#include "reports/books.hpp"
#include "routes.hpp"

namespace vrampool {

// What this thread's call of the native allocator may have.
struct NativeCall {
  struct WouldGrow {
    size_t size;
  };
  static inline thread_local NativeCall* current = nullptr;

  bool may_grow = true;
  bool is_supplied = false;  // then the pool enforces the cap
  bool refuses_once = false;
  void* segment = nullptr;
  size_t size = 0, segment_size = 0;

  // Throws WouldGrow.
  void* run(caching::CUDAAllocator& native, size_t bytes, cudaStream_t stream) {
    size = bytes;
    auto restore = c10::make_scope_exit([outer = std::exchange(current, this)] { current = outer; });
    return native.raw_alloc_with_stream(size, stream);
  }
};

// The native allocator runs this whenever none of its free blocks fits.
class BeforeNativeGrowth final : public c10::FreeMemoryCallback {
 public:
  BeforeNativeGrowth(caching::CUDAAllocator& native, TorchHooks& hooks, TorchBooks& books)
      : native_(native), hooks_(hooks), books_(books) {}

  bool Execute() override {
    const NativeCall* call = NativeCall::current;
    if (call && !call->may_grow) throw NativeCall::WouldGrow{};
    c10::DeviceIndex device = c10::cuda::current_device();
    // Only a storage from before install() calls it without us, to resize. It can't ask the pool for room.
    if (!call) hooks_.trim_finished(device);
    // Memory from elsewhere must not come on top of what the pool keeps unused, past the cap.
    if (call && !call->is_supplied && books_.growth_passes_cap(device, call->size)) {
      hooks_.is_idle(device);  // gives the last frees a moment to finish
      hooks_.trim_finished(device);
    }
    // It checks its cap next, still under its mutex.
    native_.setMemoryFraction(call && call->is_supplied ? 1 : books_.fraction_for_native(device), device);
    return false;
  }

 private:
  caching::CUDAAllocator& native_;
  TorchHooks& hooks_;
  TorchBooks& books_;
};

class PoolSegments final : public ForwardingAllocator {
 public:
  PoolSegments(CUDAAllocator& native, TorchBooks& books, Device device)
      : ForwardingAllocator(native), books_(books), device_(device) {}

  void* raw_alloc(size_t size) override {
    NativeCall* call = NativeCall::current;
    if (!call) return allocate_outside(size);
    if (std::exchange(call->refuses_once, false)) return nullptr;
    if (!call->segment || call->segment_size != size) throw NativeCall::WouldGrow{size};
    return std::exchange(call->segment, nullptr);
  }

  void raw_delete(void* segment) override {
    if (!books_.give_back_segment(segment, device_)) C10_CUDA_CHECK(cudaFree(segment));
  }

 private:
  // For a storage from before install(), which nobody can throw back to.
  static void* allocate_outside(size_t size) {
    void* segment = nullptr;
    return cudaMalloc(&segment, size) == cudaSuccess ? segment : nullptr;
  }

  TorchBooks& books_;
  const Device device_;
};

class PrivatePools {
 public:
  using Device = c10::DeviceIndex;
  using PoolId = c10::MempoolId_t;

  PrivatePools(caching::CUDAAllocator& native, TorchHooks& hooks, TorchBooks& books, TorchRoutes& routes)
      : native_(native), hooks_(hooks), books_(books), routes_(routes) {
    c10::FreeCudaMemoryCallbacksRegistry()->Register(
        "vrampool", [this] { return std::make_unique<BeforeNativeGrowth>(native_, hooks_, books_); });
  }

  void create_or_share(Device device, PoolId pool, std::shared_ptr<caching::CUDAAllocator> users) {
    // Plain segments can't be joined, so graphs of growing sizes would hold many times what expandable ones
    // do. Only a limit is worth that.
    bool keeps_source = users || find({device, pool}) || (is_expandable() && !hooks_.is_limited(device));
    bool is_supplied = !keeps_source && create_supplied(device, pool);
    if (!is_supplied) native_.createOrIncrefPool(device, pool, std::move(users));
    std::lock_guard lock(mutex_);
    sources_.try_emplace({device, pool}, is_supplied ? Source::pool : Source::elsewhere);
  }

  void release(Device device, PoolId pool) {
    bool is_last = native_.getPoolUseCount(device, pool) == 1;
    native_.releasePool(device, pool);
    std::lock_guard lock(mutex_);
    if (is_last) sources_.erase({device, pool});
  }

  void begin(Device device, PoolId pool, const TorchRoutes::Filter& filter) {
    collect_recorded(device);
    create_or_share(device, pool, nullptr);
    auto let_go = c10::make_scope_exit([&] { release(device, pool); });
    native_.beginAllocateToPool(device, pool, filter);
    routes_.begin(device, pool, filter);
  }

  void set_lends(Device device, PoolId pool, bool lends) {
    native_.setUseOnOOM(device, pool, lends);
    std::lock_guard lock(mutex_);
    if (lends)
      lenders_.emplace(device, pool);
    else
      lenders_.erase({device, pool});
    has_lenders_ = !lenders_.empty();
  }
  bool has_lenders() const { return has_lenders_.load(std::memory_order_relaxed); }

  // Null if the pool is out of memory.
  void* take(size_t size, Device device, PoolId pool, cudaStream_t stream) {
    if (is_expandable() && hooks_.is_limited(device)) {
      TORCH_WARN_ONCE(
          "Under vrampool's limit, graph pools and MemPools take plain segments in spite of "
          "expandable_segments: "
          "capture the largest graph first. Any that was made before the limit was set stays outside it");
    }
    bool is_supplied = find({device, pool}) == Source::pool;
    try {
      return take_with_segment({.is_supplied = is_supplied}, size, device, stream);
    } catch (const c10::OutOfMemoryError&) {
      // It has its memory from elsewhere, and the pool may hold what it needs.
      if (!books_.cap_allows(device, size)) throw;
      // The native allocator waits for the device, however long, before it fails beside a cache that large.
      if (hooks_.pending_above_floor(device) >= size && !hooks_.capture_is_open())
        C10_CUDA_CHECK(cudaDeviceSynchronize());
      hooks_.trim();
      return take_with_segment({.is_supplied = is_supplied}, size, device, stream);
    }
  }

  // A free block of some MemPool(use_on_oom=True), or null.
  void* borrow(size_t size, Device device, cudaStream_t stream) {
    for (auto [its_device, pool] : (void(std::lock_guard(mutex_)), Names(lenders_))) {
      if (its_device != device || routes_.leads_to(device, pool)) continue;
      auto is_this_thread = [id = std::this_thread::get_id()](cudaStream_t) {
        return std::this_thread::get_id() == id;
      };
      collect_recorded(device);
      native_.beginAllocateToPool(device, pool, is_this_thread);
      auto end = c10::make_scope_exit([&] {
        native_.endAllocateToPool(device, pool);
        release(device, pool);
      });
      if (void* block = take_at_hand(size, stream)) return block;
    }
    return nullptr;
  }

  void note_recorded_stream() { has_recorded_ = true; }

  // The native allocator takes back blocks with recorded streams only in a request outside every private
  // pool, and it sees none of those now. So it gets one that no block fits.
  void collect_recorded(Device device) {
    if (!has_recorded_ || routes_.any() || !native_.isEnabled() || hooks_.capture_is_open()) return;
    c10::cuda::CUDAGuard guard(device);
    take_at_hand(size_t{1} << 50, nullptr);
  }

 private:
  using Name = std::pair<Device, PoolId>;
  using Names = std::set<Name>;
  using Settings = c10::CachingAllocator::AcceleratorAllocatorConfig;
  enum class Source { pool, elsewhere };

  static bool is_expandable() { return Settings::use_expandable_segments(); }

  std::optional<Source> find(Name name) {
    std::lock_guard lock(mutex_);
    auto found = sources_.find(name);
    return found == sources_.end() ? std::nullopt : std::optional(found->second);
  }

  // False for one from before install(), which keeps the source that it has. There is no other way to ask.
  bool create_supplied(Device device, PoolId pool) {
    try {
      native_.createOrIncrefPool(device, pool, std::make_shared<PoolSegments>(native_, books_, device));
      return true;
    } catch (const c10::Error&) {
      return false;
    }
  }

  void* take_with_segment(NativeCall call, size_t size, Device device, cudaStream_t stream) {
    // Another thread may free a block that fits meanwhile.
    auto give_back = [&] { books_.give_back_segment(std::exchange(call.segment, nullptr), device); };
    auto at_the_end = c10::make_scope_exit([&] { call.segment ? give_back() : void(); });
    // With max_split_size_mb, a refusal makes the native allocator release this pool's oversize blocks.
    bool may_release = Settings::max_split_size() != SIZE_MAX;
    for (;;) {
      try {
        return call.run(native_, size, stream);
      } catch (const NativeCall::WouldGrow& growth) {
        call.segment_size = growth.size;
      }
      if (call.segment) give_back();
      call.segment = books_.take_segment(call.segment_size, device);
      if (call.segment) continue;
      call.refuses_once = std::exchange(may_release, false) && !hooks_.capture_is_open();
      if (!call.refuses_once) return nullptr;
    }
  }

  void* take_at_hand(size_t size, cudaStream_t stream) {
    try {
      return NativeCall{.may_grow = false}.run(native_, size, stream);
    } catch (const NativeCall::WouldGrow&) {
      return nullptr;
    }
  }

  caching::CUDAAllocator& native_;
  TorchHooks& hooks_;
  TorchBooks& books_;
  TorchRoutes& routes_;
  std::atomic<bool> has_recorded_ = false, has_lenders_ = false;
  std::mutex mutex_;
  std::map<Name, Source> sources_;  // of those in use
  Names lenders_;
};

}  // namespace vrampool
