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

Range* Pool::find_room(Lock& lock, Region& region, const Request& request, Lane& lane) {
  thread_local AllocatingThread this_thread;
  size_t size = range_size(request);
  if (!budget_.could_ever_serve(request, size)) report_shortage(request.size, request.owner);
  Stay stay(region);
  Lane& source = region.arena.source_for(lane);
  Range* block = nullptr;
  auto try_again = [&] { return (block = try_remedies(lock, region, request, source)) != nullptr; };
  auto missing = [&]() -> size_t {
    if (!setting_.is_device_memory() || !budget_.owner_may_take(request)) return 0;
    DeviceScope scope = region.arena.enter();
    return size - std::min(size - 1, budget_.ledger.unused() + budget_.room_on_card());
  };
  if ((block = try_remedies(lock, region, request, source, true))) return block;
  if (request.has_fallback) report_shortage(request.size, request.owner);
  if (ask_providers(lock, size, missing, try_again)) return block;
  std::unique_ptr<Appeal> asked = lacking_on_card(region, request) ? appeal() : nullptr;
  if (asked && (block = take_from_neighbours(lock, region, request, source, *asked))) return block;
  if (budget_.host_room() > 0) block = take_with_overflow(region, request, source, budget_.host_room());
  if (!block) report_shortage(request.size, request.owner, asked.get());
  return block;
}

// Until `try_again` is true. `missing` is 0 where more room would not help.
bool Pool::ask_providers(Lock& lock, size_t size, const std::function<size_t()>& missing,
                         const std::function<bool()>& try_again) {
  // What came back may be in pieces, or another thread may take it. The last round asks every provider.
  for (size_t wanted : {size, SIZE_MAX}) {
    size_t freed = (Unlocked(lock), setting_.reclaim(setting_.device, wanted, Cost::garbage));
    for_each_awake([&](Region& region) { region.reclaimer.await_dying_graphs(lock); });
    if (try_again()) return true;
    if (freed < wanted) break;
  }
  for (Cost cost : kLastResorts)
    while (size_t wanted = missing()) {
      size_t least = wanted - std::min(wanted - 1, budget_.host_room());
      if ((Unlocked(lock), setting_.reclaim(setting_.device, least, cost)) == 0) break;
      if (try_again()) return true;
    }
  return false;
}

Range* Pool::try_remedies(Lock& lock, Region& region, const Request& request, Lane& source,
                          bool may_ask_neighbours) {
  size_t size = range_size(request);
  if (!budget_.owner_may_take(request)) return nullptr;
  DeviceScope scope = region.arena.enter();
  region.reclaimer.note_need();
  region.reclaimer.settle(source);
  if (Range* block = wait_rather_than_grow(lock, region, request, source)) return block;
  if (Range* block = keep_to_own_limit(lock, region, request, source)) return block;
  if (!setting_.is_device_memory() && size > kLargestSmall) {
    if (Range* block = take_from_supply(region, request, source, false)) return block;
    outgrow_slabs(size, source);
  }
  if (Range* block = take_from_supply(region, request, source, true)) return block;
  if (!source.is_vouched && !source.held && region.arena.lanes().merge_vouched(source, region.fences.now()))
    if (Range* block = take_from_supply(region, request, source, true)) return block;
  if (take_from_regions(&region, size, [](Region& other) { other.reclaimer.wait_a_moment(); }))
    if (Range* block = take_from_supply(region, request, source, true)) return block;
  if (request.has_fallback) return nullptr;
  // The dearer remedies did not spare the pool these pages when it made them.
  if (PageSupply* pages = region.arena.pages(); pages && pages->has_host_zone())
    if (Range* block = take_with_overflow(region, request, source, 0)) return block;

  // Caches beside the pool come before a wait for a stream that may never finish. No limit counts them.
  if (setting_.is_device_memory() && size <= budget_.room() && pending_in_regions() > 0) {
    (Unlocked(lock), setting_.reclaim(setting_.device, size, Cost::cache));
    if (Range* block = take_from_supply(region, request, source, true)) return block;
  }
  if (Range* block = may_ask_neighbours ? take_from_sharers(lock, region, request, source) : nullptr)
    return block;
  if (Range* block = wait_rather_than_fail(lock, region, request, source)) return block;
  if (setting_.maps_pages)
    if (Range* block = take_from_supply(region, request, source, true, true)) return block;
  return budget_.owner_may_take(request) ? region.arena.take_from_other_class(size, source) : nullptr;
}

// Gives the unused pages of the others back, so that the taker can have new ones. False if there were none.
bool Pool::take_from_regions(const Region* taker, size_t bytes, const std::function<void(Region&)>& wait) {
  size_t freed = 0, before = budget_.ledger.reserved;
  for_each_awake([&](Region& region) {
    if (&region == taker || freed >= bytes ||
        region.arena.reserved() + region.arena.overflow() <= in_use_of(region))
      return;
    Stay stay(region);
    Recount recount{*this};
    wait(region);
    region.reclaimer.settle();
    size_t reserved = region.arena.reserved();
    region.arena.shrink(reserved - std::min(reserved, bytes - freed), 0);
    freed += reserved - region.arena.reserved();
  });
  return freed > 0 || budget_.ledger.reserved < before;
}

Range* Pool::take_with_overflow(Region& region, const Request& request, Lane& source, size_t host_room) {
  if (!budget_.owner_may_take(request) || !setting_.maps_pages) return nullptr;
  DeviceScope scope = region.arena.enter();
  Recount recount{*this};
  Means means{[&] { return budget_.room(); }, {}, 0, true, host_room};
  Range* block = region.arena.take_from_supply(range_size(request), source, in_use_of(region), means);
  if (block) block->overflows = true;
  return block;
}

// The lock is let go during waits, so the owner's limit is checked again each time.
Range* Pool::take_from_supply(Region& region, const Request& request, Lane& source, bool may_grow,
                              bool is_last_try) {
  if (!budget_.owner_may_take(request)) return nullptr;
  Recount recount{*this};
  Means means{{},
              [&] { return region.reclaimer.settle_own_too(source); },
              share_of(region, budget_.floor),
              is_last_try};
  if (may_grow) means.room = [&] { return budget_.room(); };
  return region.arena.take_from_supply(range_size(request), source, in_use_of(region), means);
}

// Only for work that the program would have waited for without the pool, when it freed the memory.
Range* Pool::wait_rather_than_grow(Lock& lock, Region& region, const Request& request, Lane& source) {
  // Pending host memory that is always tolerated before the host waits for it.
  constexpr size_t kHostBacklog = 256 * kMiB;
  size_t size = range_size(request);
  size_t tolerated = setting_.is_device_memory() ? std::min(size, kPageSize) - 1
                                                 : std::max(budget_.ledger.in_use, kHostBacklog);
  bool for_streamless = region.arena.streamless().bytes > tolerated && region.reclaimer.has_streamless_wait();
  bool for_own_uses = !setting_.is_device_memory() && !request.knows_its_uses && source.stream &&
                      region.reclaimer.uses.bytes_for(source) > tolerated;
  if (!for_streamless && !for_own_uses) return nullptr;
  if (Range* block = take_from_supply(region, request, source, false)) return block;
  if (for_own_uses)
    region.reclaimer.wait_for_uses_on_host(lock, request.wrap_wait, source, size);
  else
    region.reclaimer.wait_for_streamless(lock, request.wrap_wait);
  return nullptr;
}

// A library's limit is meant for what it holds of the card, so there its own allocator would wait, not grow.
Range* Pool::keep_to_own_limit(Lock& lock, Region& region, const Request& request, Lane& source) {
  if (!budget_.growth_passes_own_limit(request) || !budget_.owner_may_take(request)) return nullptr;
  Means no_room{[] { return size_t{0}; }, [&] { return region.reclaimer.settle_own_too(source); },
                share_of(region, budget_.floor)};
  Range* block = region.arena.take_from_supply(range_size(request), source, in_use_of(region), no_room);
  recount();
  if (!block && request.has_fallback) report_shortage(request.size, request.owner);
  return block ? block : wait_rather_than_fail(lock, region, request, source);
}

// Slabs can't be joined, so sizes that keep growing would leave a trail of them. Freeing one waits for the
// device, and holds up every thread's launches meanwhile. So they go back only while it is idle, and no other
// thread may start an endless kernel just then. Otherwise new ones double, so that the trail stays short.
void Pool::outgrow_slabs(size_t size, Lane& source) {
  Region& region = main_;  // host memory has no other
  constexpr size_t kTolerated = 8 * kMiB;
  size_t outgrown = region.arena.largest_hole(source), wanted = budget_.ledger.in_use + size;
  if (outgrown == 0 || budget_.ledger.reserved + size <= wanted + wanted / 4) return;
  Recount recounting{*this};
  size_t ahead = std::bit_ceil(size);
  if (budget_.ledger.unused() > kTolerated && AllocatingThread::count == 1 &&
      region.reclaimer.wait_a_moment()) {
    if (region.arena.largest_hole(source) >= size) return;
    region.arena.shrink(0, budget_.floor);
    recount();
    ahead = outgrown + outgrown / 4;
  }
  // A request far above the holes is no sign of sizes that creep up.
  if (outgrown >= size / 2 && ahead > size) region.arena.supply().grow(ahead, budget_.room());
}

// The fewest streams first, and the host last.
Range* Pool::wait_rather_than_fail(Lock& lock, Region& region, const Request& request, Lane& source) {
  size_t size = range_size(request);
  // A program that tries ever larger batches must get its error, whatever the streams are doing.
  size_t free = setting_.is_device_memory() ? setting_.driver.memory().obtainable() : kSizeBound;
  if (request.size > budget_.headroom(request.owner, free, budget_.host_room())) return nullptr;
  Stream stream = request.stream.handle;
  bool has_own_lane = source.stream && !source.held,
       stream_can_wait =
           has_own_lane && setting_.is_device_memory() && !is_default_of_other_context(source.stream);
  // Twice as much each time, so that many small blocks cost few searches.
  for (size_t bytes = size; has_own_lane && bytes <= 2 * budget_.ledger.reserved; bytes *= 2) {
    if (!(stream_can_wait ? region.reclaimer.wait_for_uses_on_stream(stream, source, bytes)
                          : region.reclaimer.wait_for_uses_on_host(lock, request.wrap_wait, source, bytes)))
      break;
    if (Range* block = take_from_supply(region, request, source, true)) return block;
  }
  if (stream_can_wait && region.reclaimer.wait_on_stream(stream, source))
    if (Range* block = take_from_supply(region, request, source, true)) return block;

  // Other threads may take and free the memory during a wait, so the last one keeps them out.
  constexpr int kWaits = 4;
  for (int waits = 1; waits <= kWaits; ++waits) {
    if (!region.reclaimer.wait_on_host(waits < kWaits ? &lock : nullptr, request.wrap_wait)) break;
    if (Range* block = take_from_supply(region, request, source, true)) return block;
  }
  auto wait = [&](Region& other) { other.reclaimer.wait_on_host(&lock, request.wrap_wait); };
  return take_from_regions(&region, size, wait) ? take_from_supply(region, request, source, true) : nullptr;
}

// With no owner, the request came from reserve().
void Pool::report_shortage(size_t size, std::optional<Owner> owner, Appeal* appeal) {
  Shortage shortage{size, owner, pending(), main_.arena.growth_step(), std::nullopt};
  if (appeal) shortage.neighbours = appeal->holders();
  if (setting_.kind != Kind::pinned) {
    DeviceScope scope = main_.arena.enter();
    shortage.card = setting_.driver.memory();
  }
  throw Error(VRAMPOOL_OUT_OF_MEMORY, describe(shortage, setting_, budget_));
}

}  // namespace vrampool::core
