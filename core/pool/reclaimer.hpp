// Turns freed memory into memory that others may take: by fences, and when it must, by waits.
#pragma once

#include <chrono>

#include "base/spin_lock.hpp"
#include "order/uses.hpp"
#include "pool/arena.hpp"

namespace vrampool::core {

// Every call runs under the pool's lock.
class Reclaimer {
 public:
  Reclaimer(const PoolSetting& setting, Fences& fences, Arena& arena)
      : uses(setting.driver, setting.captures), setting_(setting), fences_(fences), arena_(arena) {}

  Uses uses;

  // Bytes that are free, but for unfinished work and graphs.
  size_t pending() { return arena_.lanes().pending() + uses.bytes(); }

  // The block is being freed, and goes back to its own lane once its recorded streams have finished.
  void await_uses(Range* block);
  // A block has gone to the streamless lane. cuMemFree would wait here for the work queued so far. The pool
  // only marks that work, so that it can wait for it later, and for nothing that is queued meanwhile.
  void note_streamless_free(Owner owner, size_t size) noexcept;

  // A fence finishes only after all work that is queued before it. So when much memory waits for one, it is
  // recorded before a request's kernels are queued, and not when the memory is needed.
  void fence_early_if_due() {
    if (arena_.unfenced() >= kPageSize || arena_.is_crowded()) [[unlikely]]
      fence_early();
  }
  // Memory was wanted that was not at hand, so early fences are worth their cost again.
  void note_need() { fence_gap_ = 0; }
  // No block is live and awake. A job that runs again meets its cached aliases only if it gets the same
  // places, so the last one must leave no mark on the free memory.
  void start_afresh(const Lane& taker);
  void await_dying_graphs(SpinLock::Held& lock);

  // The rest need a DeviceScope.

  // Frees up whatever has finished, without waiting. Fences unless only the taker's own memory is left.
  void settle(Lane& taker);
  void settle() { settle(arena_.clean()); }
  // For the taker's own memory too, with wait_a_moment(), unless the device is still busy with a fence.
  Epoch settle_own_too(Lane& taker) {
    if (fences_.finished() + 1 == fences_.now()) wait_a_moment();
    settle(taker);
    return fences_.now();
  }
  // For all queued work, but only as long as an idle device needs to say so. True if it has finished.
  bool wait_a_moment();
  // For all queued work, of which some may never finish. True if it has.
  bool wait_until(std::chrono::steady_clock::time_point deadline, SpinLock::Held& lock);
  // For a device that is known to have no work left.
  void note_standstill();
  // Also for the work that other threads queue meanwhile.
  bool wait_for_idle_device(std::chrono::steady_clock::time_point deadline, SpinLock::Held& lock);

  // Each wait is false if there is nothing to wait for, or a capture is open. One on the host lets go of the
  // lock meanwhile, if given it.

  // For what cuMemFree would have waited for already.
  bool has_streamless_wait() const;
  bool wait_for_streamless(SpinLock::Held& lock, WaitWrapper wrap_wait);
  // For the streams that were recorded for the lane's own blocks, until about so many bytes are back.
  bool wait_for_uses_on_stream(Stream stream, Lane& lane, size_t bytes);
  bool wait_for_uses_on_host(SpinLock::Held& lock, WaitWrapper wrap_wait, Lane& lane, size_t bytes);
  // For all queued work, after which every freed block is safe.
  bool wait_on_stream(Stream stream, Lane& lane);
  bool wait_on_host(SpinLock::Held* lock, WaitWrapper wrap_wait);

 private:
  // Early fences start this many requests apart, and drift apart while the pool has no need of them.
  static constexpr uint64_t kShortestFenceGap = 16, kLongestFenceGap = 1 << 16;

  void fence_early();
  std::shared_ptr<const Fence> fence();
  void wait_for(const Fence& fence, SpinLock::Held* lock, WaitWrapper wrap_wait);
  void collect();
  void return_to_own_lanes();

  const PoolSetting& setting_;
  Fences& fences_;
  Arena& arena_;
  uint64_t last_early_fence_ = 0, fence_gap_ = 0;
  Epoch collected_ = 0, given_up_on_ = 0;
  std::shared_ptr<const Fence> last_streamless_;
  size_t streamless_bytes_ = 0;  // freed since the last such fence
};

}  // namespace vrampool::core
