// Tensors of private pools that other processes hold. Keeping the storage is not enough: a resize frees its
// block.
#pragma once

#include <c10/core/Allocator.h>

#include <atomic>
#include <map>
#include <mutex>

namespace vrampool {

class SentBlocks {
 public:
  // Empty until the block is freed. From then on it owns the block.
  using Keeper = std::shared_ptr<c10::DataPtr>;

  Keeper keep(void* block) {
    std::lock_guard lock(mutex_);
    Keeper keeper = keepers_[block].lock();
    if (!keeper) keepers_[block] = keeper = std::make_shared<c10::DataPtr>();
    any_ = true;
    return keeper;
  }

  // For each free. Null unless someone keeps the block.
  Keeper forget(void* block) {
    if (!any_) return nullptr;
    std::lock_guard lock(mutex_);
    auto entry = keepers_.extract(block);
    any_ = !keepers_.empty();
    return entry ? entry.mapped().lock() : nullptr;
  }

 private:
  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::map<void*, std::weak_ptr<c10::DataPtr>> keepers_;
};

}  // namespace vrampool
