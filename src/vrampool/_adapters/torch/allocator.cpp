// PyTorch's CUDA allocator, on the pool. Graph pools and MemPools stay with the native allocator.
// build.py compiles this on first use.
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAGuard.h>

#include <map>

#include "conversions.hpp"
#include "forwarding.hpp"
#include "history.hpp"
#include "pinned.hpp"
#include "routes.hpp"

namespace vrampool {
namespace {

class PoolAllocator;
PoolAllocator* instance;  // never destroyed: tensors are still freed while the process exits
void delete_block(void* block);

class PoolAllocator final : public ForwardingAllocator {
 public:
  PoolAllocator(CUDAAllocator& native, TorchHooks& hooks)
      : ForwardingAllocator(native),
        hooks_(hooks),
        routes_(hooks),
        delete_private_(native.raw_deleter()),
        caching_(native.isEnabled()) {}

  std::string name() override { return "vrampool"; }

  // Graph trees need every block, private ones too, to have this one deleter and itself as the context.
  c10::DeleterFnPtr raw_deleter() const override { return caching_ ? delete_block : native_.raw_deleter(); }

  void init(int device_count) override {
    native_.init(device_count);
    has_one_device_ = device_count == 1;
  }

  c10::DataPtr allocate(size_t size) override {
    Device device = has_one_device_.load(std::memory_order_relaxed) ? 0 : c10::cuda::current_device();
    if (!caching_.load(std::memory_order_relaxed)) [[unlikely]]
      return native_.allocate(size);
    return own(take(size, device, for_pool(c10::cuda::getCurrentCUDAStream(device))), device);
  }

  void* raw_alloc(size_t size) override {
    Device device = c10::cuda::current_device();
    return take(size, device, for_pool(c10::cuda::getCurrentCUDAStream(device)));
  }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return take(size, c10::cuda::current_device(), {stream, false});
  }

  void raw_delete(void* block) override {
    if (!free_if_pooled(block)) native_.raw_delete(block);
  }

  void delete_owned(void* block) {
    if (!free_if_pooled(block)) delete_private_(block);
  }

  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (!data.get()) return;
    // A foreign tensor may be another library's array in the pool.
    bool is_foreign = data.get_deleter() != delete_block;
    if (hooks_.record_stream(data.get(), is_foreign, for_pool(stream))) return;
    if (is_foreign) return native_.recordStream(data, stream);
    // The native allocator heeds only its own deleter. With no context, that never runs on this twin.
    c10::DataPtr twin(data.get(), nullptr, delete_private_, data.device());
    native_.recordStream(twin, stream);
  }

  void* getBaseAllocation(void* address, size_t* size) override {
    TorchBlock block = hooks_.block_at(address, true);
    if (!block.start) return native_.getBaseAllocation(address, size);
    if (size) *size = block.size;
    return block.start;
  }

  caching::ShareableHandle shareIpcHandle(void* address) override {
    TORCH_CHECK(
        !hooks_.block_at(address, true).start,
        "vrampool has no legacy IPC handle for this tensor. Send it with torch.multiprocessing, or with "
        "torch.multiprocessing.reductions.reduce_tensor as it is after install()");
    return native_.shareIpcHandle(address);
  }

  void enable(bool value) override {
    native_.enable(value);
    caching_ = value;
  }

  void emptyCache(PoolId pool) override {
    native_.emptyCache(pool);
    if (pool == PoolId{0, 0}) hooks_.trim();
  }

  // cuDNN's autotuner sizes its workspace by this.
  void cacheInfo(Device device, size_t* largest) override { *largest = hooks_.headroom(device); }

  void setMemoryFraction(double fraction, Device device) override {
    native_.setMemoryFraction(fraction, device);
    hooks_.limit_to_fraction(device, fraction);
  }

  void beginAllocateToPool(Device device, PoolId pool, std::function<bool(cudaStream_t)> filter) override {
    native_.beginAllocateToPool(device, pool, filter);
    routes_.begin(device, pool, filter);
  }

  void endAllocateToPool(Device device, PoolId pool) override {
    routes_.end(device, pool);
    native_.endAllocateToPool(device, pool);
  }

  caching::CheckpointDelta setCheckpointPoolState(Device device,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    caching::CheckpointDelta delta = native_.setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& data : delta.dataptrs_allocd) data = adopt(std::move(data));
    return delta;
  }

#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    return adopt(native_.allocateWithAddress(size, address));
  }
#endif

  void enablePeerAccess(Device device, Device peer) override {
    native_.enablePeerAccess(device, peer);
    hooks_.open_to(peer, device);
  }

  // Without peer access, a plain copy can't cross devices from mapped pages.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    if (has_peer_access || to_device == from_device)
      return cudaMemcpyAsync(to, from, size, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  caching::DeviceStats getDeviceStats(Device device) override {
    caching::DeviceStats stats = native_.getDeviceStats(device);
    TorchUsage usage = hooks_.usage(device);
    std::lock_guard lock(mutex_);
    const Tally& tally = tallies_[device];
    for (auto* bytes : {&stats.allocated_bytes, &stats.active_bytes, &stats.requested_bytes})
      add(*bytes, usage.bytes, tally.at_reset.bytes);
    for (auto* blocks : {&stats.allocation, &stats.active}) add(*blocks, usage.blocks, tally.at_reset.blocks);
    add(stats.reserved_bytes, usage.reach, {});
    stats.num_ooms += tally.shortages;
    return stats;
  }

  void resetAccumulatedStats(Device device) override {
    native_.resetAccumulatedStats(device);
    TorchUsage usage = hooks_.usage(device);
    std::lock_guard lock(mutex_);
    tallies_[device] = {usage, 0};
  }

  void resetPeakStats(Device device) override {
    native_.resetPeakStats(device);
    hooks_.reset_peaks(device);
  }

  void recordHistory(bool on, caching::CreateContextFn gather, size_t most_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    native_.recordHistory(on, gather, most_entries, when, clear, skipped);
    history_.configure(on, gather, most_entries, when, clear, skipped);
  }

  caching::SnapshotInfo snapshot(PoolId pool, bool with_traces) override {
    caching::SnapshotInfo snapshot = native_.snapshot(pool, with_traces);
    if (pool != PoolId{0, 0}) return snapshot;
    auto add_segment = [](void* to, TorchBlock block) {
      instance->history_.add_segment(*static_cast<caching::SnapshotInfo*>(to), block);
    };
    hooks_.for_each_block(add_segment, &snapshot);
    std::ranges::sort(snapshot.segments, {}, &caching::SegmentInfo::address);
    if (with_traces) history_.add_traces(snapshot);
    return snapshot;
  }

#ifdef HAS_getContextForPointer
  TorchHistory::Context getContextForPointer(const void* address) override {
    TorchBlock block = hooks_.block_at(const_cast<void*>(address), true);
    return block.start ? history_.context_of(block.start) : native_.getContextForPointer(address);
  }
#endif

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(observer);
    std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  const TorchRoutes& routes() const { return routes_; }

  size_t private_bytes(Device device) {
    if (!native_.initialized() || device >= c10::cuda::device_count()) return 0;
    return static_cast<size_t>(native_.getDeviceStats(device).reserved_bytes[0].current);
  }

  // Gives back the memory of dead graphs and MemPools. PyTorch forbids that during a capture.
  void drain() {
    if (native_.initialized() && !routes_.any() && !hooks_.capture_is_open() &&
        private_bytes(c10::cuda::current_device()) > 0)
      native_.emptyCache({0, 0});
  }

 private:
  struct Tally {
    TorchUsage at_reset;
    int64_t shortages;
  };

  static c10::DataPtr own(void* block, Device device) {
    return {block, block, delete_block, c10::Device(c10::DeviceType::CUDA, device)};
  }
  static c10::DataPtr adopt(c10::DataPtr native) {
    return own(native.release_context(), native.device().index());
  }

  // The pool does not tell small blocks from large, so only the totals are kept.
  static void add(c10::CachingAllocator::StatArray& stats, TorchAmount amount, TorchAmount at_reset) {
    add_to_stat(stats[0], amount, at_reset);
  }

  void* take(size_t size, Device device, TorchStream stream) {
    if (size == 0) return nullptr;
    auto handle = static_cast<cudaStream_t>(stream.handle);
    if (routes_.any() && routes_.takes(device, handle)) [[unlikely]]
      return take_private(size, handle);
    void* block = hooks_.allocate(size, device, stream);
    if (!block) [[unlikely]]
      report_shortage(size, device, handle);
    if (history_.is_on()) [[unlikely]]
      history_.allocated(block, size, device, handle, getUserMetadata());
    if (c10::memoryProfilingEnabled()) [[unlikely]]
      report_to_profiler(block, true);
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) [[unlikely]]
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    return block;
  }

  bool free_if_pooled(void* block) {
    if (!block) return true;
    if (history_.is_on()) [[unlikely]]
      history_.freed(block);
    if (was_profiled_.load(std::memory_order_relaxed) && c10::memoryProfilingEnabled()) [[unlikely]]
      report_to_profiler(block, false);
    const auto* sanitizer = c10::impl::GPUTrace::get_trace();
    if (sanitizer && hooks_.block_at(block, false).start) [[unlikely]]
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<uintptr_t>(block));
    return hooks_.free(block);
  }

  [[gnu::noinline]] void* take_private(size_t size, cudaStream_t stream) {
    try {
      return native_.raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError&) {
      hooks_.trim();
      return native_.raw_alloc_with_stream(size, stream);
    }
  }

  [[noreturn, gnu::noinline]] void report_shortage(size_t size, Device device, cudaStream_t stream) {
    std::string message = hooks_.shortage();
    std::unique_lock lock(mutex_);
    ++tallies_[device].shortages;
    auto observers = observers_;
    lock.unlock();
    auto [free_bytes, total_bytes] = getMemoryInfo(device);
    TorchUsage usage = hooks_.usage(device);
    if (history_.is_on()) history_.ran_out(size, free_bytes, device, stream);
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), usage.bytes.now, usage.reach.now,
                                     c10::Device(c10::DeviceType::CUDA, device));
    for (const auto& observer : observers) observer(device, size, total_bytes, free_bytes);
    // Accelerate, Lightning and others look for these first words before they shrink a batch.
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. vrampool is ", message);
  }

  [[gnu::noinline]] void report_to_profiler(void* address, bool is_new) {
    was_profiled_ = true;  // until then, frees need not ask
    TorchBlock block = hooks_.block_at(address, false);
    if (!block.start) return;
    TorchUsage usage = hooks_.usage(block.device);
    auto size = static_cast<int64_t>(block.size);
    c10::reportMemoryUsageToProfiler(address, is_new ? size : -size,
                                     usage.bytes.now - (is_new ? 0 : block.size), usage.reach.now,
                                     c10::Device(c10::DeviceType::CUDA, static_cast<Device>(block.device)));
  }

  TorchHooks& hooks_;
  TorchRoutes routes_;
  TorchHistory history_;
  // Asked for while caching is off, the native deleter would be cudaFree.
  const c10::DeleterFnPtr delete_private_;
  std::atomic<bool> caching_;
  std::atomic<bool> has_one_device_ = false, was_profiled_ = false;
  std::mutex mutex_;
  std::map<Device, Tally> tallies_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

void delete_block(void* block) { instance->delete_owned(block); }

void drain() noexcept {
  try {
    instance->drain();
  } catch (const std::exception&) {
    // Only a remedy has failed. Whoever needed the memory reports the shortage.
  }
}

}  // namespace
}  // namespace vrampool

#pragma GCC visibility push(default)
extern "C" {

size_t vrampool_torch_private_bytes(int device) noexcept {
  return vrampool::instance->private_bytes(static_cast<c10::DeviceIndex>(device));
}

void vrampool_torch_install(vrampool::TorchHooks* hooks) noexcept {
  using namespace vrampool;
  instance = new PoolAllocator(*caching::get(), *hooks);
  caching::allocator.store(instance);
  c10::SetAllocator(c10::DeviceType::CUDA, instance, 1);
  at::setHostAllocator(c10::DeviceType::CUDA, new PinnedAllocator(*hooks, instance->routes()), 1);
  hooks->add_cache(drain);
}
}
#pragma GCC visibility pop
