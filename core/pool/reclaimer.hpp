// Turns freed memory into memory that others may take: by fences, and when it must, by waits.
#pragma once

#include "base/spin_lock.hpp"
#include "pool/arena.hpp"

namespace vrampool::core {

// Every call runs under the pool's lock. All but the first three need a DeviceScope.
class Reclaimer {
 public:
  Reclaimer(Driver& driver, Fences& fences, Arena& arena) : driver_(driver), fences_(fences), arena_(arena) {}

  // A fence finishes only after all work that is queued before it. So when much memory waits for one, it is
  // recorded before a request's kernels are queued, and not when the memory is needed.
  void fence_early_if_due() {
    if (arena_.unfenced() >= kPageSize || arena_.is_crowded()) [[unlikely]]
      fence_early();
  }
  // Memory was wanted that was not at hand, so early fences are worth their cost again.
  void note_need() { fence_gap_ = 0; }
  void await_dying_graphs(SpinLock::Held& lock);

  // Makes clean whatever has finished, without waiting. Fences unless only the taker's own memory is left.
  void settle(Lane& taker);
  void settle() { settle(arena_.clean()); }
  // Makes the stream wait for all queued work, after which every freed block is safe for it. Both waits are
  // false if there is nothing to wait for, or a capture is open.
  bool wait_on_stream(Stream stream, Lane& lane);
  // Lets go of the lock meanwhile, if given one.
  bool wait_on_host(SpinLock::Held* lock, WaitWrapper wrap_wait);

 private:
  // Early fences start this many requests apart, and drift apart while the pool has no need of them.
  static constexpr uint64_t kShortestFenceGap = 16, kLongestFenceGap = 1 << 16;

  void fence_early();
  std::shared_ptr<const Fence> fence();
  void collect();

  Driver& driver_;
  Fences& fences_;
  Arena& arena_;
  uint64_t last_early_fence_ = 0, fence_gap_ = 0;
  Epoch collected_ = 0;
};

}  // namespace vrampool::core
