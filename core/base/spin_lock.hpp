// A lock for sections that mostly take nanoseconds. Unlocking is a plain store, which halves a mutex's cost.
// A thread that does not get it soon joins a queue, which the others may pass only so often.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <mutex>

namespace vrampool::core {

class SpinLock {
 public:
  using Held = std::unique_lock<SpinLock>;

  void lock() {
    if (queued_.load(std::memory_order_relaxed) || held_.exchange(true, std::memory_order_acquire))
        [[unlikely]]
      contend();
  }
  bool try_lock();
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  static constexpr uint32_t kSeats = 64;

  bool try_to_pass();
  void contend();

  std::atomic<bool> held_ = false;
  std::atomic<uint32_t> queued_ = 0, tickets_ = 0;
  std::atomic<uint32_t> passes_left_ = 0;
  // The last ticket called at each seat. With one word for all, each call would wake the whole queue.
  std::array<std::atomic<uint32_t>, kSeats> called_{};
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
