// What the pool does when nothing at hand fits, cheapest remedy first.
#include "pool/messages.hpp"
#include "pool/pool.hpp"

namespace vrampool::core {
namespace {

// Counts the live threads for which some pool has had to find room. Any of them may launch work at any time.
struct AllocatingThread {
  static inline std::atomic<int> count = 0;
  AllocatingThread() { ++count; }
  ~AllocatingThread() { --count; }
};

}  // namespace

Range* Pool::find_room(Lock& lock, const Request& request, Lane& lane) {
  thread_local AllocatingThread this_thread;
  size_t size = range_size(request);
  if (!budget_.could_ever_serve(request, size)) report_shortage(request.size, request.owner);
  Lane& source = arena_.source_for(lane);
  if (Range* block = try_remedies(lock, request, source)) return block;
  if (request.has_fallback) report_shortage(request.size, request.owner);
  // What came back may be in pieces, or another thread may take it. The last round asks every provider.
  for (size_t wanted : {size, SIZE_MAX}) {
    size_t freed = (Unlocked(lock), setting_.reclaim(setting_.device, wanted, Cost::garbage));
    reclaimer_.await_dying_graphs(lock);
    if (Range* block = try_remedies(lock, request, source)) return block;
    if (freed < wanted) break;
  }
  report_shortage(request.size, request.owner);
}

Range* Pool::try_remedies(Lock& lock, const Request& request, Lane& source) {
  size_t size = range_size(request);
  if (!budget_.owner_may_take(request)) return nullptr;
  DeviceScope scope = arena_.enter();
  reclaimer_.note_need();
  reclaimer_.settle(source);
  if (Range* block = wait_rather_than_grow(lock, request, source)) return block;
  if (Range* block = keep_to_own_limit(lock, request, source)) return block;
  if (!setting_.is_device_memory() && size > kLargestSmall) {
    if (Range* block = take_from_supply(request, source, false)) return block;
    outgrow_slabs(size, source);
  }
  if (Range* block = take_from_supply(request, source, true)) return block;
  if (request.has_fallback) return nullptr;

  // Caches beside the pool come before a wait for a stream that may never finish. No limit counts them.
  if (setting_.is_device_memory() && size <= budget_.room() && reclaimer_.pending() > 0) {
    (Unlocked(lock), setting_.reclaim(setting_.device, size, Cost::cache));
    if (Range* block = take_from_supply(request, source, true)) return block;
  }
  if (Range* block = wait_rather_than_fail(lock, request, source)) return block;
  if (setting_.maps_pages)
    if (Range* block = take_from_supply(request, source, true, true)) return block;
  return budget_.owner_may_take(request) ? arena_.take_from_other_class(size, source) : nullptr;
}

// The lock is let go during waits, so the owner's limit is checked again each time.
Range* Pool::take_from_supply(const Request& request, Lane& source, bool may_grow, bool is_last_try) {
  if (!budget_.owner_may_take(request)) return nullptr;
  Recount recount{*this};
  Means means{{}, [&] { return reclaimer_.settle_own_too(source); }, budget_.floor, is_last_try};
  if (may_grow) means.room = [&] { return budget_.room(); };
  return arena_.take_from_supply(range_size(request), source, budget_.ledger.in_use, means);
}

// Only for work that the program would have waited for without the pool, when it freed the memory.
Range* Pool::wait_rather_than_grow(Lock& lock, const Request& request, Lane& source) {
  // Pending host memory that is always tolerated before the host waits for it.
  constexpr size_t kHostBacklog = 256 * kMiB;
  size_t size = range_size(request);
  size_t tolerated = setting_.is_device_memory() ? std::min(size, kPageSize) - 1
                                                 : std::max(budget_.ledger.in_use, kHostBacklog);
  bool for_streamless = arena_.streamless().bytes > tolerated && reclaimer_.has_streamless_wait();
  bool for_own_uses = !setting_.is_device_memory() && !request.knows_its_uses && source.stream &&
                      reclaimer_.uses.bytes_for(source) > tolerated;
  if (!for_streamless && !for_own_uses) return nullptr;
  if (Range* block = take_from_supply(request, source, false)) return block;
  if (for_own_uses)
    reclaimer_.wait_for_uses_on_host(lock, request.wrap_wait, source, size);
  else
    reclaimer_.wait_for_streamless(lock, request.wrap_wait);
  return nullptr;
}

// A library's limit is meant for what it holds of the card, so there its own allocator would wait, not grow.
Range* Pool::keep_to_own_limit(Lock& lock, const Request& request, Lane& source) {
  if (!budget_.growth_passes_own_limit(request) || !budget_.owner_may_take(request)) return nullptr;
  Means no_room{[] { return size_t{0}; }, [&] { return reclaimer_.settle_own_too(source); }, budget_.floor};
  Range* block = arena_.take_from_supply(range_size(request), source, budget_.ledger.in_use, no_room);
  recount();
  if (!block && request.has_fallback) report_shortage(request.size, request.owner);
  return block ? block : wait_rather_than_fail(lock, request, source);
}

// Slabs can't be joined, so sizes that keep growing would leave a trail of them. Freeing one waits for the
// device, and holds up every thread's launches meanwhile. So they go back only while it is idle, and no other
// thread may start an endless kernel just then. Otherwise new ones double, so that the trail stays short.
void Pool::outgrow_slabs(size_t size, Lane& source) {
  constexpr size_t kTolerated = 8 * kMiB;
  size_t outgrown = arena_.largest_hole(source), wanted = budget_.ledger.in_use + size;
  if (outgrown == 0 || budget_.ledger.reserved + size <= wanted + wanted / 4) return;
  Recount recounting{*this};
  size_t ahead = std::bit_ceil(size);
  if (budget_.ledger.unused() > kTolerated && AllocatingThread::count == 1 && reclaimer_.wait_a_moment()) {
    if (arena_.largest_hole(source) >= size) return;
    arena_.shrink(0, budget_.floor);
    recount();
    ahead = outgrown + outgrown / 4;
  }
  // A request far above the holes is no sign of sizes that creep up.
  if (outgrown >= size / 2 && ahead > size) arena_.supply().grow(ahead, budget_.room());
}

// The fewest streams first, and the host last.
Range* Pool::wait_rather_than_fail(Lock& lock, const Request& request, Lane& source) {
  size_t size = range_size(request);
  // A program that tries ever larger batches must get its error, whatever the streams are doing.
  size_t free = setting_.is_device_memory() ? setting_.driver.memory().obtainable() : kSizeBound;
  if (request.size > budget_.headroom(request.owner, free)) return nullptr;
  Stream stream = request.stream.handle;
  bool has_own_lane = source.stream && !source.held,
       stream_can_wait =
           has_own_lane && setting_.is_device_memory() && !is_default_of_other_context(source.stream);
  // Twice as much each time, so that many small blocks cost few searches.
  for (size_t bytes = size; has_own_lane && bytes <= 2 * budget_.ledger.reserved; bytes *= 2) {
    if (!(stream_can_wait ? reclaimer_.wait_for_uses_on_stream(stream, source, bytes)
                          : reclaimer_.wait_for_uses_on_host(lock, request.wrap_wait, source, bytes)))
      break;
    if (Range* block = take_from_supply(request, source, true)) return block;
  }
  if (stream_can_wait && reclaimer_.wait_on_stream(stream, source))
    if (Range* block = take_from_supply(request, source, true)) return block;

  // Other threads may take and free the memory during a wait, so the last one keeps them out.
  constexpr int kWaits = 4;
  for (int waits = 1; waits <= kWaits; ++waits) {
    if (!reclaimer_.wait_on_host(waits < kWaits ? &lock : nullptr, request.wrap_wait)) break;
    if (Range* block = take_from_supply(request, source, true)) return block;
  }
  return nullptr;
}

// With no owner, the request came from reserve().
void Pool::report_shortage(size_t size, std::optional<Owner> owner) {
  Shortage shortage{size, owner, pending(), arena_.growth_step(), std::nullopt};
  if (setting_.kind != Kind::pinned) {
    DeviceScope scope = arena_.enter();
    shortage.card = setting_.driver.memory();
  }
  throw Error(VRAMPOOL_OUT_OF_MEMORY, describe(shortage, setting_, budget_));
}

}  // namespace vrampool::core
