// Sizing a pool from outside, and saying what it holds.
#include "base/environment.hpp"
#include "base/host.hpp"
#include "pool/messages.hpp"
#include "pool/pool.hpp"

namespace vrampool::core {
namespace {

// A library's own cache waits for the device only if it has a whole segment to give back. Nobody can say
// whether it would have one now, so the wait has an end, which is later when more is at stake.
std::chrono::seconds patience_for(size_t bytes) {
  constexpr size_t kWorthOneSecond = 64 * kMiB, kMostSeconds = 30;
  return std::chrono::seconds(std::min(1 + bytes / kWorthOneSecond, kMostSeconds));
}

}  // namespace

void Pool::reserve(size_t bytes) {
  Lock lock(lock_);
  await_opening(lock);
  size_t step = main_.arena.growth_step(), limit = budget_.limit;
  if (bytes <= limit && limit >= step) bytes = std::min(bytes, round_down(limit, step));
  for (std::unique_ptr<Appeal> asked; bytes > budget_.ledger.on_card();) {
    DeviceScope scope = main_.arena.enter();
    Recount recount{*this};
    size_t missing = bytes - budget_.ledger.on_card(), room = budget_.room();
    bool is_possible = missing <= room && (setting_.kind == Kind::managed || bytes <= setting_.capacity);
    if (is_possible && fits([&] { main_.arena.supply(); }) && main_.arena.supply().grow(missing, room)) break;
    missing = round_up(missing, main_.arena.growth_step());
    if (is_possible && missing <= room && !asked) asked = appeal();
    if (!asked ||
        !(ask_neighbours(lock, *asked, missing, Favour::sleep) || wait_for_neighbours(lock, *asked, missing)))
      report_shortage(bytes, std::nullopt, asked.get());
  }
  budget_.floor = std::max(budget_.floor, bytes);
}

void Pool::regrow_to_floor() noexcept try {
  Lock lock(lock_);
  size_t held = budget_.ledger.on_card() + budget_.ledger.asleep;
  if (budget_.floor <= held || !main_.arena.has_supply()) return;
  DeviceScope scope = main_.arena.enter();
  Recount recount{*this};
  main_.arena.supply().grow(budget_.floor - held, budget_.room());
} catch (const std::exception&) {
  // The pool grows as it needs to.
}

size_t Pool::limit() {
  Lock lock(lock_);
  return budget_.limit;
}

void Pool::set_limit(size_t bytes) {
  Lock lock(lock_);
  const Ledger& ledger = budget_.ledger;
  auto refuse_because = [&](const std::string& cause) {
    refuse("can't limit " + title_of(setting_) + " to " + format_size(bytes) + ": " + cause);
  };
  if (bytes < ledger.in_use - std::min(ledger.in_use, ledger.overflow))
    refuse_because(format_size(ledger.in_use) + " is in use. Free some first");
  if (bytes < budget_.floor)
    refuse_because("reserve() keeps " + format_size(budget_.floor) +
                   ". Call free_unused() first to undo that");
  size_t floor = std::min(budget_.floor, round_down(bytes, main_.arena.growth_step()));
  if (ledger.on_card() > bytes) shrink(lock, bytes, floor, Trim::all);
  if (ledger.on_card() > bytes)
    refuse_because(format_size(ledger.on_card()) + " stays reserved after trimming, because live blocks" +
                   (floor ? ", graphs or reserve()" : " or graphs") + " hold parts of it. Free some first");
  budget_.limit = bytes;
  budget_.floor = std::min(budget_.floor, floor);
}

void Pool::check_overflow(size_t bytes) {
  if (size_t host = host::total_memory(), most = std::min(host, environment::pinned_limit(host));
      bytes > most)
    refuse("can't overflow by " + format_size(bytes) + ": the host can lock " + format_size(most) +
           " of its " + format_size(host) + ". Ask for less, or raise that with VRAMPOOL_PINNED_LIMIT");
}

void Pool::set_overflow_limit(size_t bytes) {
  auto refuse_because = [&](const std::string& cause) {
    refuse("can't let " + title_of(setting_) + " overflow by " + format_size(bytes) + ": " + cause);
  };
  if (bytes > 0 && !setting_.is_device_memory()) refuse_because("only device memory can overflow");
  check_overflow(bytes);
  Lock lock(lock_);
  if (bytes > 0 && !setting_.maps_pages) refuse_because(kSlabsCannot);
  if (budget_.ledger.overflow > bytes) shrink(lock, budget_.ledger.on_card(), budget_.floor, Trim::all);
  if (budget_.ledger.overflow > bytes && bytes < budget_.overflow_limit)
    refuse_because("live blocks hold " + format_size(budget_.ledger.overflow) + " there. Free some first");
  budget_.overflow_limit = bytes;
}

void Pool::trim(Trim how, size_t enough) {
  if (how != Trim::all && Doorway::is_closed()) return;  // that is not worth the context's return
  Doorway::Passage();                                    // not under the lock
  if (how != Trim::to_floor_no_wait) loans_.settle.load()();
  Lock lock(lock_);
  if (how == Trim::all) for_each_heap([&](Heap& heap) { heap.reclaimer.await_dying_graphs(lock); });
  size_t on_card = budget_.ledger.on_card();
  shrink(lock, on_card - std::min(on_card, enough), how == Trim::all ? 0 : budget_.floor, how);
  if (how == Trim::all) budget_.floor = budget_.overflow_unasked = 0;
  lock.unlock();
  // They are slow to make, so a library that empties its cache after each step must not cost them.
  if (setting_.keeper && (how == Trim::all || setting_.kind == Kind::pinned))
    setting_.keeper->release_spare_host_pages();
  if (how != Trim::to_floor_no_wait) loans_.settle.load()();
}

void Pool::shrink(Lock& lock, size_t target, size_t floor, Trim how) {
  for_each_heap([&](Heap& heap) { shrink(lock, heap, target, floor, how); });
}

// What is left to the heap, of so many bytes on the card for the whole pool.
size_t Pool::share_of(const Heap& heap, size_t whole) const {
  return whole - std::min(whole, budget_.ledger.on_card() - heap.arena.reserved());
}

void Pool::shrink(Lock& lock, Heap& heap, size_t target, size_t floor, Trim how) {
  if (!heap.arena.has_supply()) return;
  DeviceScope scope = heap.arena.enter();
  Recount recount{*this};
  if (heap.arena.page_bytes().asleep > 0) {  // graphs and loans may have ended
    heap.reclaimer.settle();
    heap.reclaimer.wait_a_moment();
    heap.arena.release_off_card();
  }
  // cuDNN's autotuner empties the cache again and again: don't stall it when there is nothing to gain.
  bool may_gain =
      heap.arena.reserved() + heap.arena.overflow() > std::max(in_use_of(heap), share_of(heap, floor));
  auto began = std::chrono::steady_clock::now();
  if (may_gain && how == Trim::to_floor) wait_as_a_cache_would(lock, heap);
  if (may_gain && how == Trim::all) heap.reclaimer.wait_on_host(&lock, nullptr);
  if (may_gain) heap.reclaimer.settle();
  // The driver would wait without end to free a slab, and hold up every thread meanwhile.
  if (size_t slabs =
          may_gain && how != Trim::all ? heap.arena.supply().freeable_with_wait(share_of(heap, floor)) : 0) {
    bool is_idle = how == Trim::to_floor
                       ? heap.reclaimer.wait_for_idle_device(began + patience_for(slabs), lock)
                       : heap.reclaimer.wait_a_moment();
    if (!is_idle) return;
  }
  heap.arena.shrink(share_of(heap, target), share_of(heap, floor));
}

void Pool::wait_as_a_cache_would(Lock& lock, Heap& heap) {
  heap.arena.lanes().release_dead_graphs(heap.fences.now());
  size_t pending = heap.reclaimer.pending(), step = heap.arena.growth_step();
  if (pending == 0) return;
  bool has_only_scraps = in_use_of(heap) > 0 && heap.reclaimer.uses.bytes() < step &&
                         !heap.arena.lanes().has_pending_range(step);
  if (has_only_scraps)
    heap.reclaimer.wait_a_moment();
  else
    heap.reclaimer.wait_until(std::chrono::steady_clock::now() + patience_for(pending), lock);
}

size_t Pool::pending_in_heaps() {
  size_t bytes = 0;
  for_each_heap([&](Heap& heap) { bytes += heap.reclaimer.pending(); });
  return bytes;
}

size_t Pool::pending_above_floor() {
  Lock lock(lock_);
  size_t reserved = budget_.ledger.reserved;
  return std::min(pending_in_heaps(), reserved - std::min(reserved, budget_.floor));
}

size_t Pool::headroom(Owner owner) {
  size_t free = (DeviceScope(setting_.driver, setting_.device), setting_.driver.memory().free);
  Lock lock(lock_);
  return budget_.headroom(owner, free);
}

void Pool::open_to(int device) {
  Lock lock(lock_);
  for_each_heap([&](Heap& heap) { heap.arena.open_to(device); });
}

void Pool::fence_ahead() {
  Lock lock(lock_);
  if (budget_.ledger.reserved == budget_.ledger.in_use) return;
  DeviceScope scope = main_.arena.enter();
  for_each_heap([](Heap& heap) { heap.reclaimer.settle(); });
}

bool Pool::is_idle() {
  Lock lock(lock_);
  DeviceScope scope = main_.arena.enter();
  return main_.reclaimer.wait_a_moment();
}

Statistics Pool::statistics() {
  Lock lock(lock_);
  if (pending() > 0 && !Doorway::is_closed()) {
    DeviceScope scope = main_.arena.enter();
    for_each_heap([](Heap& heap) { heap.reclaimer.settle(); });
  }
  const Ledger& ledger = budget_.ledger;
  Statistics statistics{
      ledger.reserved, ledger.in_use,  pending(), ledger.peak_reserved, ledger.peak_in_use, 0, {},
      ledger.asleep,   ledger.overflow};
  statistics.paged_in = ledger.paging.in;
  statistics.paged_out = ledger.paging.out;
  statistics.paging_seconds = ledger.paging.seconds;
  loans_.for_each_held([&](const Range* block, const char* reason) {
    if (block->state == Range::State::live) statistics.immovable[reason] += block->size;
  });
  for_each_heap([&](const Heap& heap) { statistics.driver_calls += heap.arena.driver_calls(); });
  for (auto [region, usage] : ledger.by_region)
    statistics.by_region.emplace_back(regions::name(region), usage);
  for (size_t owner = 0; owner < setting_.owners.count(); ++owner)
    if (const Usage& usage = ledger.by_owner[owner]; usage.blocks_ever > 0)
      statistics.by_owner.emplace_back(setting_.owners.name(static_cast<Owner>(owner)), usage.bytes);
  return statistics;
}

uint64_t Pool::driver_calls() {
  Lock lock(lock_);
  uint64_t calls = 0;
  for_each_heap([&](const Heap& heap) { calls += heap.arena.driver_calls(); });
  return calls;
}

void Pool::recount() {
  size_t bytes = 0, overflow = 0;
  bool has_any_away = false;
  for_each_heap([&](Heap& heap) {
    bytes += heap.arena.reserved() + heap.arena.overflow();
    overflow += heap.arena.overflow();
    has_any_away |= heap.has_any_away();
  });
  has_any_away_.store(has_any_away, std::memory_order_relaxed);
  if (has_any_away) has_been_off_card_ = true;
  budget_.ledger.overflow = overflow;
  if (bytes == budget_.ledger.reserved) return;
  budget_.ledger.set_reserved(bytes);
  observers_.tell(&Observer::reserved, {setting_.kind, setting_.device, 0, bytes});
}

}  // namespace vrampool::core
