#include "base/spin_lock.hpp"

#include <chrono>
#include <thread>

namespace vrampool::core {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::microseconds kFirstGap(1), kLook(2), kSleep(20);
// Enough to fill the time in which the next in the queue wakes. A bound in time would leave the length of a
// turn to the scheduler, and some would be a hundred times as long as others.
constexpr uint32_t kPassesInTurn = 2048;
constexpr auto kRelaxed = std::memory_order_relaxed;

}  // namespace

bool SpinLock::try_lock() {
  return !held_.load(kRelaxed) && !held_.exchange(true, std::memory_order_acquire);
}

// Moving the pool's state to another core costs more than a section, so the holder gets a run of them.
bool SpinLock::try_to_pass() {
  for (auto gap = kFirstGap;; gap *= 2) {
    uint32_t passes = passes_left_.load(kRelaxed);
    if (passes == 0 && queued_.load(kRelaxed) > 0) return false;
    if (try_lock()) {
      if (passes > 0) passes_left_.store(passes - 1, kRelaxed);
      return true;
    }
    if (gap >= kSleep) return false;
    for (auto until = Clock::now() + gap; Clock::now() < until;) continue;
  }
}

[[gnu::noinline]] void SpinLock::contend() {
  if (try_to_pass()) return;

  ++queued_;
  uint32_t ticket = tickets_++;
  std::atomic<uint32_t>& seat = called_[ticket % kSeats];
  for (uint32_t called; (called = seat.load()) != ticket;) seat.wait(called);

  // The holder may be mapping pages for milliseconds, or be off its core.
  for (auto until = Clock::now() + kLook; !try_lock();) {
    if (Clock::now() < until) continue;
    passes_left_.store(0, kRelaxed);
    std::this_thread::sleep_for(kSleep);
    until = Clock::now() + kLook;
  }
  passes_left_.store(kPassesInTurn, kRelaxed);
  --queued_;

  std::atomic<uint32_t>& next = called_[++ticket % kSeats];
  next.store(ticket);
  next.notify_all();
}

}  // namespace vrampool::core
