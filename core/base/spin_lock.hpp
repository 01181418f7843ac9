// A lock for sections that mostly take nanoseconds. Unlocking is a plain store, which halves a mutex's cost.
#pragma once

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

namespace vrampool::core {

class SpinLock {
 public:
  using Held = std::unique_lock<SpinLock>;

  void lock() {
    if (held_.exchange(true, std::memory_order_acquire)) [[unlikely]]
      contend();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  bool try_lock() {
    return !held_.load(std::memory_order_relaxed) && !held_.exchange(true, std::memory_order_acquire);
  }

  [[gnu::noinline]] void contend() {
    using Clock = std::chrono::steady_clock;
    constexpr std::chrono::microseconds kFirstGap(1), kLook(2), kSleep(20);
    // Moving the pool's state to another core costs more than a section, so the holder gets a run of them.
    for (auto gap = kFirstGap; gap < kSleep; gap *= 2) {
      for (auto until = Clock::now() + gap; Clock::now() < until;) std::this_thread::yield();
      if (try_lock()) return;
    }
    // The holder is mapping pages for milliseconds, or lets go so briefly that single looks would miss it.
    for (;; std::this_thread::sleep_for(kSleep))
      for (auto until = Clock::now() + kLook; Clock::now() < until;)
        if (try_lock()) return;
  }

  std::atomic<bool> held_ = false;
};

// The inverse of a lock guard.
class Unlocked {
 public:
  explicit Unlocked(SpinLock::Held& lock) : lock_(lock) { lock.unlock(); }
  Unlocked(const Unlocked&) = delete;
  ~Unlocked() { lock_.lock(); }

 private:
  SpinLock::Held& lock_;
};

}  // namespace vrampool::core
