// What the pool does when nothing at hand fits, cheapest remedy first.
#include "pool/pool.hpp"
#include "supply/page_supply.hpp"
#include "supply/slab_supply.hpp"

namespace vrampool::core {
namespace {

// Pending host memory that is always tolerated before the host waits for it.
constexpr size_t kHostBacklog = 256 * kMiB;
// When more is in use than ever before, the pool grows by up to this fraction beyond it rather than stitch.
// At other times it does not: each growth changes later placements, and a repeating program must settle.
constexpr size_t kSlackDivisor = 100;

// The inverse of a lock guard.
class Unlocked {
 public:
  explicit Unlocked(std::unique_lock<SpinLock>& lock) : lock_(lock) { lock.unlock(); }
  ~Unlocked() { lock_.lock(); }

 private:
  std::unique_lock<SpinLock>& lock_;
};

}  // namespace

Range* Pool::find_room(Lock& lock, const Request& request, Lane& lane) {
  size_t size = range_size(request);
  // Managed memory may exceed the device, if its user asks for that with a limit.
  size_t most =
      setting_.kind == Kind::managed && limit_ != kNoLimit ? limit_ : std::min(limit_, setting_.capacity);
  if (size <= most && request.size <= ledger_.by_owner[request.owner].limit) {
    if (Range* block = try_remedies(lock, request, source_for(lane))) return block;
    {
      Unlocked unlocked(lock);
      setting_.relieve();
    }
    await_dying_graphs(lock);
    if (Range* block = try_remedies(lock, request, source_for(lane))) return block;
  }
  report_shortage(request.size, request.owner);
}

Range* Pool::try_remedies(Lock& lock, const Request& request, Lane& source) {
  size_t size = range_size(request);
  if (!owner_may_take(request)) return nullptr;
  DeviceScope scope = enter();
  // The lock is let go during waits, so the owner's limit is checked again each time.
  auto attempt = [&](bool may_grow) {
    return owner_may_take(request) ? try_supply(size, source, may_grow) : nullptr;
  };
  fence_gap_ = 0;
  settle(source);
  if (should_wait_rather_than_grow(size)) {
    if (Range* block = attempt(false)) return block;
    wait_on_host(&lock, request.wrap_wait);
  }
  if (Range* block = attempt(true)) return block;

  if (source.stream && !source.held && wait_on_stream(request.stream.handle, source))
    if (Range* block = attempt(true)) return block;

  // Other threads may take and free the memory during a wait, so the last one keeps them out.
  constexpr int kWaits = 4;
  for (int waits = 1; waits <= kWaits && wait_on_host(waits < kWaits ? &lock : nullptr, request.wrap_wait);
       ++waits)
    if (Range* block = attempt(true)) return block;

  // Small and large blocks share a page only as the last resort.
  if (!owner_may_take(request)) return nullptr;
  space_.store.prepare(1);
  for (Lane* lane : {&source, &space_.clean})
    if (Range* range = lane->bins(size > kLargestSmall).find(size)) return space_.take(range, size);
  return nullptr;
}

Range* Pool::try_supply(size_t size, Lane& source, bool may_grow) {
  retire_recent();
  bool small = size <= kLargestSmall;
  if (Range* block = take_at_hand(size, source)) return block;

  Recount recount{*this};
  size_t wanted = ledger_.in_use + size;
  Need need{.size = small ? kPageSize : size,
            .for_small_blocks = small,
            .lane = source,
            .room = 0,
            .lean_size = wanted > high_water_ ? wanted + wanted / kSlackDivisor : 0,
            .bytes_requested = bytes_requested_};
  Range* range = supply().reuse(need);
  if (!range && may_grow) {
    need.room = room();
    range = supply_->obtain(need);
  }
  if (range) high_water_ = std::max(high_water_, wanted);
  return range && small ? space_.open_small_page(range, size) : range;
}

bool Pool::should_wait_rather_than_grow(size_t size) {
  size_t waiting = lanes_.streamless.bytes;
  if (is_device_memory()) return waiting >= std::min(size, kPageSize);
  return waiting > std::max(ledger_.in_use, kHostBacklog);
}

// Makes the stream wait for all queued work, after which every freed block is safe for it.
bool Pool::wait_on_stream(Stream stream, Lane& lane) {
  retire_recent();
  if (lanes_.awaiting_fence(lane) == 0) return false;
  std::shared_ptr<const Fence> everything = fence();
  if (!everything) return false;
  for (const OwnedEvent& event : everything->events) driver_.wait_on_stream(stream, event);
  lanes_.hand_over(lane, everything->epoch);
  return true;
}

// Lets go of the lock meanwhile, if given one. False if there is nothing to wait for, or a capture is open.
bool Pool::wait_on_host(Lock* lock, WaitWrapper wrap_wait) {
  retire_recent();
  lanes_.release_dead_graphs(fences_.now());
  if (lanes_.awaiting_fence(space_.clean) == 0) return false;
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

// The driver tells of a destroyed graph from a thread of its own, a moment later.
void Pool::await_dying_graphs(Lock& lock) {
  constexpr int kMostMilliseconds = 20;
  retire_recent();
  for (int waited = 0; waited < kMostMilliseconds && lanes_.held_bytes() > 0 && lanes_.any_graph_is_alive();
       ++waited) {
    Unlocked unlocked(lock);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

// A fence finishes only after all work that is queued before it. So when much memory waits for one, it is
// recorded now, before this request's kernels are queued, and not when the memory is needed.
void Pool::fence_early() {
  bool crowded = lanes_.is_crowded();
  if (!crowded && (unfenced_ < ledger_.reserved / 32 || requests_ - last_early_fence_ < fence_gap_)) return;
  last_early_fence_ = requests_;
  fence_gap_ = std::clamp(fence_gap_ * 2, kShortestFenceGap, kLongestFenceGap);
  DeviceScope scope = enter();
  if (!crowded) {
    fence();
    return;
  }
  settle(space_.clean);
  lanes_.sweep();
}

std::shared_ptr<const Fence> Pool::fence() {
  retire_recent();
  fences_.poll();
  std::shared_ptr<const Fence> recorded = fences_.record();
  unfenced_ = 0;
  return recorded;
}

// Makes clean whatever has finished, without waiting.
void Pool::settle(Lane& taker) {
  retire_recent();
  lanes_.release_dead_graphs(fences_.now());
  bool untidy = supply_ && supply_->wants_tidying();
  if (untidy || lanes_.has_unfenced(taker, fences_.now())) fence();
  collect();
  if (untidy) supply_->tidy(fences_.finished(), fences_.now(), lanes_.any_graph_is_alive());
}

void Pool::collect() {
  fences_.poll();
  if (collected_ < fences_.finished()) {
    lanes_.collect(fences_.finished());
    collected_ = fences_.finished();
  }
}

// Pinned memory belongs to no device, and must not cost a context on one that the program does not use.
DeviceScope Pool::enter() {
  if (setting_.kind == Kind::pinned && !supply_) context_device_ = device_in_use(driver_);
  return {driver_, context_device_};
}

Supply& Pool::supply() {
  if (supply_) return *supply_;
  if (!setting_.maps_pages)
    return *(supply_ = std::make_unique<SlabSupply>(counted_, captures_, space_, setting_.kind));
  supply_ = std::make_unique<PageSupply>(counted_, space_, setting_.device);
  for (int peer : peers_) supply_->open_to(peer);
  return *supply_;
}

size_t Pool::room() {
  size_t most = limit_;
  // Nothing tells how much of it is on the card already, so all of it counts against what is free.
  if (setting_.kind == Kind::managed && limit_ == kNoLimit) most = driver_.memory().free;
  most = std::min(most, kSizeBound / 2);
  return most - std::min(most, supply().reserved());
}

}  // namespace vrampool::core
