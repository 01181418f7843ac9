// The parts of PyTorch's allocator interface that stay with its native allocator.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace vrampool {

namespace caching = c10::cuda::CUDACachingAllocator;

class ForwardingAllocator : public caching::CUDAAllocator {
 public:
  using Device = c10::DeviceIndex;
  using PoolId = c10::MempoolId_t;

  explicit ForwardingAllocator(CUDAAllocator& native) : native_(native) {}

  bool initialized() override { return native_.initialized(); }
  bool isEnabled() const override { return native_.isEnabled(); }
  double getMemoryFraction(Device device) override { return native_.getMemoryFraction(device); }
  void copy_data(void* to, const void* from, size_t size) const override {
    native_.copy_data(to, from, size);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Device device) override {
    return native_.getExpandableSegmentSizes(device);
  }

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
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return native_.getIpcDevPtr(std::move(handle));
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
