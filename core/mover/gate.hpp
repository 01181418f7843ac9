// Keeps GPU work apart from moves. Every call that queues work is inside the gate while it runs.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>

#include "base/coarse_clock.hpp"

namespace vrampool::core {

class Gate {
 public:
  // False if it is closed. A thread that is inside always passes, since the mover waits for it anyway.
  bool try_enter() {
    if (depth_++ > 0 || try_enter_unlisted()) [[likely]]
      return true;
    depth_ = 0;
    return false;
  }
  // For a caller that will queue nothing, but must leave.
  void enter_anyway() { state_ += depth_++ == 0; }
  void leave() {
    if (--depth_ == 0) leave_unlisted();
  }

  // These two leave the thread's depth alone, which takes a call to reach. A call within such a one may have
  // to wait until the mover gives up.
  bool try_enter_unlisted() {
    if (!(state_.fetch_add(1, std::memory_order_acquire) & kClosed)) [[likely]]
      return true;
    state_.fetch_sub(1, std::memory_order_relaxed);
    return false;
  }
  void leave_unlisted() {
    if (uint64_t tick = processor_ticks() >> kTickBits; tick != last_tick_.load(std::memory_order_relaxed))
        [[unlikely]] {
      last_tick_.store(tick, std::memory_order_relaxed);
      note_work();
    }
    state_.fetch_sub(1, std::memory_order_release);
  }

  void close() { state_ |= kClosed; }
  void open() { state_ &= ~kClosed; }
  bool is_empty() const { return (state_ & ~kClosed) == 0; }
  // How many of this thread's calls are inside.
  static int depth() { return depth_; }

  // To within some milliseconds.
  std::chrono::nanoseconds since_last_work() const {
    return std::chrono::nanoseconds(is_empty() ? coarse_nanoseconds() - last_work_ : 0);
  }
  void note_work() { last_work_ = coarse_nanoseconds(); }

  // In a forked child, where the other threads are gone.
  void forget_other_threads() { state_ = depth_ > 0; }

 private:
  static constexpr uint32_t kClosed = 1u << 31;
  static constexpr int kTickBits = 18;  // 0.1 ms on x86-64, and 10 ms at most on ARM

  // Not inline, or the extension module would have a second one.
  static constinit thread_local int depth_;
  std::atomic<uint64_t> last_tick_ = 0;
  std::atomic<uint32_t> state_ = 0;  // how many threads are inside
  std::atomic<int64_t> last_work_ = coarse_nanoseconds();
};

}  // namespace vrampool::core
