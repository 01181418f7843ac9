#include "pool/reclaimer.hpp"

namespace vrampool::core {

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
  Lanes& lanes = arena_.lanes();
  lanes.release_dead_graphs(fences_.now());
  bool untidy = arena_.has_supply() && arena_.supply().wants_tidying();
  if (untidy || lanes.has_unfenced(taker, fences_.now())) fence();
  collect();
  if (untidy) arena_.supply().tidy(fences_.finished(), fences_.now(), lanes.any_graph_is_alive());
}

bool Reclaimer::wait_on_stream(Stream stream, Lane& lane) {
  if (arena_.lanes().awaiting_fence(lane) == 0) return false;
  std::shared_ptr<const Fence> everything = fence();
  if (!everything) return false;
  for (const OwnedEvent& event : everything->events) driver_.wait_on_stream(stream, event);
  arena_.lanes().hand_over(lane, everything->epoch);
  return true;
}

bool Reclaimer::wait_on_host(SpinLock::Held* lock, WaitWrapper wrap_wait) {
  arena_.lanes().release_dead_graphs(fences_.now());
  if (arena_.lanes().awaiting_fence(arena_.clean()) == 0) return false;
  std::shared_ptr<const Fence> everything = fence();
  if (!everything) return false;
  auto wait = [&] { everything->wait_on_host(driver_); };
  if (lock) {
    Unlocked unlocked(*lock);
    wrap_wait ? wrap_wait(wait) : wait();
  } else {
    wait();
  }
  fences_.note_finished(everything->epoch);
  collect();
  return true;
}

std::shared_ptr<const Fence> Reclaimer::fence() {
  arena_.end_epoch();
  fences_.poll();
  return fences_.record();
}

void Reclaimer::collect() {
  fences_.poll();
  if (collected_ < fences_.finished()) {
    arena_.lanes().collect(fences_.finished());
    collected_ = fences_.finished();
  }
}

}  // namespace vrampool::core
