// An allocator that hands every call to another, so that a subclass shows only what it changes.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace vrampool {

namespace caching = c10::cuda::CUDACachingAllocator;

class ForwardingAllocator : public caching::CUDAAllocator {
 public:
  using Device = c10::DeviceIndex;
  using PoolId = c10::MempoolId_t;

  explicit ForwardingAllocator(CUDAAllocator& native) : native_(native) {}

  std::string name() override { return native_.name(); }
  void init(int device_count) override { native_.init(device_count); }
  void enable(bool value) override { native_.enable(value); }
  bool initialized() override { return native_.initialized(); }
  bool isEnabled() const override { return native_.isEnabled(); }
  double getMemoryFraction(Device device) override { return native_.getMemoryFraction(device); }
  void setMemoryFraction(double fraction, Device device) override {
    native_.setMemoryFraction(fraction, device);
  }

  c10::DataPtr allocate(size_t size) override { return native_.allocate(size); }
  void* raw_alloc(size_t size) override { return native_.raw_alloc(size); }
  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    return native_.raw_alloc_with_stream(size, stream);
  }
  void raw_delete(void* block) override { native_.raw_delete(block); }
  using CUDAAllocator::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    native_.recordStream(data, stream);
  }
  void* getBaseAllocation(void* address, size_t* size) override {
    return native_.getBaseAllocation(address, size);
  }
  void emptyCache(PoolId pool) override { native_.emptyCache(pool); }
  void cacheInfo(Device device, size_t* largest) override { native_.cacheInfo(device, largest); }
  void enablePeerAccess(Device device, Device peer) override { native_.enablePeerAccess(device, peer); }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool has_peer_access) override {
    return native_.memcpyAsync(to, to_device, from, from_device, size, stream, has_peer_access);
  }
  void copy_data(void* to, const void* from, size_t size) const override {
    native_.copy_data(to, from, size);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Device device) override {
    return native_.getExpandableSegmentSizes(device);
  }

  void beginAllocateToPool(Device device, PoolId pool, std::function<bool(cudaStream_t)> filter) override {
    native_.beginAllocateToPool(device, pool, std::move(filter));
  }
  void endAllocateToPool(Device device, PoolId pool) override { native_.endAllocateToPool(device, pool); }
  void releasePool(Device device, PoolId pool) override { native_.releasePool(device, pool); }
  int getPoolUseCount(Device device, PoolId pool) override { return native_.getPoolUseCount(device, pool); }
  void setUseOnOOM(Device device, PoolId pool, bool use) override { native_.setUseOnOOM(device, pool, use); }
  void setNoSplit(Device device, PoolId pool) override { native_.setNoSplit(device, pool); }
  void createOrIncrefPool(Device device, PoolId pool, std::shared_ptr<CUDAAllocator> allocator) override {
    native_.createOrIncrefPool(device, pool, std::move(allocator));
  }
  bool checkPoolLiveAllocations(Device device, PoolId pool, const std::unordered_set<void*>& live) override {
    return native_.checkPoolLiveAllocations(device, pool, live);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(Device device, PoolId pool) override {
    return native_.getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(Device device,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    return native_.setCheckpointPoolState(device, std::move(state));
  }
  caching::ShareableHandle shareIpcHandle(void* address) override { return native_.shareIpcHandle(address); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
  }

  caching::DeviceStats getDeviceStats(Device device) override { return native_.getDeviceStats(device); }
  void resetAccumulatedStats(Device device) override { native_.resetAccumulatedStats(device); }
  void resetPeakStats(Device device) override { native_.resetPeakStats(device); }
  caching::SnapshotInfo snapshot(PoolId pool, bool with_traces) override {
    return native_.snapshot(pool, with_traces);
  }
  void recordHistory(bool on, caching::CreateContextFn gather, size_t most_entries,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    native_.recordHistory(on, gather, most_entries, when, clear, skipped);
  }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    native_.attachOutOfMemoryObserver(std::move(observer));
  }
  bool isHistoryEnabled() override { return native_.isHistoryEnabled(); }
  void pushCompileContext(std::string& context) override { native_.pushCompileContext(context); }
  void popCompileContext() override { native_.popCompileContext(); }
  void setUserMetadata(const std::string& metadata) override { native_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native_.getUserMetadata(); }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& annotation) override {
    native_.recordAnnotation(annotation);
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native_.attachAllocatorTraceTracker(std::move(tracker));
  }

#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return native_.supportsUserMetadata(); }
#endif
#ifdef HAS_markCaptureBegin
  void markCaptureBegin(Device device) override { native_.markCaptureBegin(device); }
  void markCaptureEnd(Device device) override { native_.markCaptureEnd(device); }
#endif
#ifdef HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native_.attachOomRejectionObserver(std::move(observer));
  }
#endif

 protected:
  CUDAAllocator& native_;
};

}  // namespace vrampool
