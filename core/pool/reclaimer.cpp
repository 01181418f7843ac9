#include "pool/reclaimer.hpp"

#include <chrono>
#include <thread>

namespace vrampool::core {

void Reclaimer::await_uses(Range* block) {
  DeviceScope scope = arena_.enter();
  if (uses.is_due()) collect();
  uses.keep(block, fences_.now());
  arena_.note_unfenced(block->size);
}

void Reclaimer::note_streamless_free(Owner owner, size_t size) noexcept try {
  // A fence costs microseconds, and a few small blocks are not worth a wait.
  if (setting_.owners.waits_by_itself[owner] || (streamless_bytes_ += size) < kLargestSmall) return;
  DeviceScope scope = arena_.enter();
  if (std::shared_ptr<const Fence> recorded = fence()) last_streamless_ = std::move(recorded);
  streamless_bytes_ = 0;
} catch (const std::exception&) {
  // The pool then grows rather than waits. At exit the driver is gone.
}

void Reclaimer::fence_early() {
  bool crowded = arena_.is_crowded();
  if (!crowded &&
      (arena_.unfenced() < arena_.reserved() / 32 || arena_.requests() - last_early_fence_ < fence_gap_))
    return;
  last_early_fence_ = arena_.requests();
  fence_gap_ = std::clamp(fence_gap_ * 2, kShortestFenceGap, kLongestFenceGap);
  DeviceScope scope = arena_.enter();
  if (!crowded) {
    fence();
    return;
  }
  settle();
  arena_.lanes().sweep();
}

[[gnu::noinline]] void Reclaimer::start_afresh(const Lane& taker) {
  DeviceScope scope = arena_.enter();
  note_need();
  if (arena_.lanes().pending() + arena_.clean().bytes > taker.bytes) settle();
  arena_.has_stitched = false;
}

// The driver tells of a destroyed graph from a thread of its own, a moment later.
void Reclaimer::await_dying_graphs(SpinLock::Held& lock) {
  constexpr int kMostMilliseconds = 20;
  for (int waited = 0; waited < kMostMilliseconds; ++waited) {
    if (arena_.lanes().held_bytes() == 0 || !arena_.lanes().any_graph_is_alive()) return;
    Unlocked unlocked(lock);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void Reclaimer::settle(Lane& taker) {
  return_to_own_lanes();
  Lanes& lanes = arena_.lanes();
  lanes.release_dead_graphs(fences_.now());
  bool untidy = arena_.has_supply() && arena_.supply().wants_tidying();
  if (untidy || lanes.has_unfenced(taker, fences_.now()) || uses.has_unfenced(fences_.now())) fence();
  collect();
  if (untidy) arena_.supply().tidy(fences_.finished(), fences_.now(), lanes.any_graph_is_alive());
}

bool Reclaimer::wait_a_moment() {
  // An event takes this long at most to pass through an idle device.
  constexpr std::chrono::microseconds kMoment(200);
  std::shared_ptr<const Fence> everything = fence();
  if (!everything) return false;
  for (auto until = std::chrono::steady_clock::now() + kMoment;;) {
    bool is_late = std::chrono::steady_clock::now() > until;
    collect();
    if (fences_.finished() >= everything->epoch) return true;
    if (is_late) return false;
  }
}

bool Reclaimer::wait_until(std::chrono::steady_clock::time_point deadline, SpinLock::Held& lock) {
  constexpr std::chrono::microseconds kNap(50);
  Epoch everything = fences_.now();
  if (wait_a_moment()) return true;
  // Work that outlasted one such wait is not waited for again. An open capture allows no fence.
  if (given_up_on_ > fences_.finished() || fences_.now() == everything) return false;
  for (; fences_.finished() < everything; collect()) {
    if (std::chrono::steady_clock::now() > deadline) {
      given_up_on_ = everything;
      return false;
    }
    Unlocked unlocked(lock);
    std::this_thread::sleep_for(kNap);
  }
  return true;
}

void Reclaimer::note_standstill() {
  arena_.lanes().release_dead_graphs(fences_.now());
  arena_.end_epoch();
  fences_.note_standstill();
  collect();
}

bool Reclaimer::wait_for_idle_device(std::chrono::steady_clock::time_point deadline, SpinLock::Held& lock) {
  // On a card that other processes use, even an idle device's event waits for its turn.
  constexpr std::chrono::milliseconds kTurn(10);
  for (;;) {
    auto began = std::chrono::steady_clock::now();
    if (!wait_until(deadline, lock)) return false;
    if (std::chrono::steady_clock::now() - began < kTurn) return true;
  }
}

bool Reclaimer::has_streamless_wait() const {
  return last_streamless_ && last_streamless_->epoch > fences_.finished();
}

bool Reclaimer::wait_for_streamless(SpinLock::Held& lock, WaitWrapper wrap_wait) {
  if (!has_streamless_wait()) return false;
  std::shared_ptr<const Fence> kept = last_streamless_;  // another thread may replace it meanwhile
  wait_for(*kept, &lock, wrap_wait);
  return true;
}

bool Reclaimer::wait_for_uses_on_stream(Stream stream, Lane& lane, size_t bytes) {
  // A stream that waited for an event from outside its capture would invalidate that.
  if (meets_capture(stream, setting_.driver)) return false;
  auto await = [&](SharedEvents events) {
    for (const auto& event : events) setting_.driver.wait_on_stream(stream, *event);
  };
  return uses.release_after(lane, bytes, await, [&](Range* block) { arena_.put_back(block, lane); });
}

bool Reclaimer::wait_for_uses_on_host(SpinLock::Held& lock, WaitWrapper wrap_wait, Lane& lane, size_t bytes) {
  SharedEvents events;
  if (!uses.release_after(lane, bytes, [&](SharedEvents needed) { events = std::move(needed); }, {}))
    return false;
  wait_unlocked(lock, wrap_wait, [&] {
    for (const auto& event : events) setting_.driver.wait_on_host(*event);
  });
  return_to_own_lanes();
  return true;
}

bool Reclaimer::wait_on_stream(Stream stream, Lane& lane) {
  if (arena_.lanes().awaiting_fence(lane) + uses.bytes() == 0) return false;
  std::shared_ptr<const Fence> everything = fence();
  if (!everything) return false;
  for (const OwnedEvent& event : everything->events) setting_.driver.wait_on_stream(stream, event);
  arena_.lanes().hand_over(lane, everything->epoch);
  uses.release_up_to(everything->epoch, [&](Range* block) { arena_.put_back(block, lane); });
  return true;
}

bool Reclaimer::wait_on_host(SpinLock::Held* lock, WaitWrapper wrap_wait) {
  arena_.lanes().release_dead_graphs(fences_.now());
  if (arena_.lanes().awaiting_fence(arena_.clean()) + uses.bytes() == 0) return false;
  std::shared_ptr<const Fence> everything = fence();
  if (everything) wait_for(*everything, lock, wrap_wait);
  return everything != nullptr;
}

void Reclaimer::wait_for(const Fence& fence, SpinLock::Held* lock, WaitWrapper wrap_wait) {
  auto wait = [&] { fence.wait_on_host(setting_.driver); };
  lock ? wait_unlocked(*lock, wrap_wait, wait) : wait();
  fences_.note_finished(fence.epoch);
  collect();
}

std::shared_ptr<const Fence> Reclaimer::fence() {
  arena_.end_epoch();
  fences_.poll();
  return fences_.record();
}

void Reclaimer::collect() {
  fences_.poll();
  if (collected_ < fences_.finished()) {
    uses.release_up_to(fences_.finished(), [&](Range* block) { arena_.put_back(block, arena_.clean()); });
    arena_.lanes().collect(fences_.finished());
    collected_ = fences_.finished();
  }
  arena_.lanes().collect_vouched(fences_.now());
  return_to_own_lanes();
}

// The host may touch host memory at once, so what one stream may take again, any may. Only a library that
// vouches for its own order keeps its blocks.
void Reclaimer::return_to_own_lanes() {
  if (uses.bytes() == 0) return;
  uses.release_finished([&](Range* block) {
    bool is_for_anyone = !setting_.is_device_memory() && !is_key_of_host(block->lane->stream);
    arena_.put_back(block, is_for_anyone ? arena_.clean() : *block->lane);
  });
}

}  // namespace vrampool::core
