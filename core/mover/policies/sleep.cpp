// A whole process leaves for backups, behind the closed gate. A region leaves for host pages, since other
// work goes on and may touch it.
#include <bitset>

#include "mover/policies/sleeper.hpp"
#include "pool/messages.hpp"

namespace vrampool::core {
namespace {

using Rest = Range::Rest;

bool has(const std::vector<RegionId>& regions, const Range& block) {
  return std::ranges::count(regions, block.region) > 0;
}
bool is_roused(const Range& block) { return block.is_awake() && block.sleeps_alone && block.region; }

struct Departure {
  std::bitset<Heap::kForRegions + 1> heaps;
  Blocks blocks;
  PageList kept, blank;  // pages with no block left awake
  Sleeper::Stayed stayed;

  bool has_heap(const Heap& heap) const { return heaps[heap.number]; }
};

Departure plan_departure(const Mover& mover, const SleepOrder& order) {
  Departure plan;
  if (order.regions.empty()) plan.heaps.set();
  for (const auto* regions : {&order.regions, &order.discarded})
    for (RegionId region : *regions) plan.heaps.set(Heap::number_for(region));

  Blocks staying, kept, discarded;
  for (BlockAt block :
       mover.blocks_where([&](BlockAt one) { return plan.heaps[Heap::number_for(one.range->region)]; })) {
    const Range& range = *block.range;
    bool is_chosen = range.state == Range::State::live && (!order.is_for_roused || is_roused(range)) &&
                     (order.regions.empty() || has(order.regions, range) || has(order.discarded, range));
    const char* reason = is_chosen ? mover.reason_to_stay(block) : nullptr;
    if (reason) plan.stayed[reason] += range.size;
    bool leaves = is_chosen && !reason;
    if (leaves) plan.blocks.push_back(block);
    bool is_lost = range.rest == Rest::discarded || (leaves && has(order.discarded, range));
    (range.is_awake() && !leaves ? staying : is_lost ? discarded : kept).push_back(block);
  }
  PageList spared = either(mover.pages_of(staying), mover.immovable_pages());
  PageList with_bytes =
      either(mover.pages_of(kept), mover.pages_of_graphs([&](Heap& heap) { return plan.has_heap(heap); }));
  plan.kept = without(with_bytes, spared);
  plan.blank = without(mover.pages_of(discarded), either(with_bytes, spared));
  return plan;
}

size_t overflow_of(const Mover& mover) {
  size_t bytes = 0;
  for (Pool* pool : mover.pools()) bytes += mover.budget_of(*pool).ledger.overflow;
  return bytes;
}

[[noreturn]] void give_up(const std::string& cause) {
  throw Error(VRAMPOOL_DRIVER_ERROR, "can't sleep: " + cause + ". Nothing has moved");
}

}  // namespace

Clock::time_point after(Seconds timeout) {
  if (!(timeout.count() >= 0)) refuse("a timeout must be a number of seconds that is not negative");
  constexpr Seconds kForEver = std::chrono::years(10);
  return Clock::now() + std::chrono::duration_cast<Clock::duration>(std::min(timeout, kForEver));
}

auto Sleeper::sleep(const SleepOrder& order, const Backups& backups) -> Stayed {
  if (Gate::depth() > 0) give_up("this thread is in the middle of a call to the GPU");
  residency_.for_each_pool([](Pool& pool) {
    if (!pool.setting().maps_pages) refuse(title_of(pool.setting()) + " can't sleep: " + kSlabsCannot);
    pool.settle_loans();
  });
  bool is_by_name = !order.regions.empty();
  if (is_by_name) make_host_pages_ahead(order, backups);

  Stayed stayed;
  const char* obstacle = at_standstill(residency_, after(order.timeout), order.heed_signals, [&] {
    if (!residency_.is_asleep() && residency_.gate.since_last_work() < order.idle_for)
      give_up("the process has been at work too lately");
    Mover mover(residency_);
    mover.note_standstill();
    Departure plan = plan_departure(mover, order);
    PageList leaving = only(plan.kept, is_on_card);
    // While the process sleeps, they lie in backups, where its next work could not leave them.
    PageList stored =
        only(plan.kept, [&](const PageAt& page) { return is_by_name && page.record->is_stored(); });
    require_room_on_host(bytes_of(leaving) + bytes_of(stored), !is_by_name, backups.pinned,
                         overflow_of(mover));
    mover.move_in({.to_card = {}, .to_host = stored, .without_room = {}});
    mover.move_out(leaving, Mover::As::asleep, is_by_name ? nullptr : &backups, [&] {
      for (BlockAt block : plan.blocks) {
        Range& range = *block.range;
        range.sleeps_alone = is_by_name || (range.sleeps_alone && !range.is_awake());
        mover.count_as(block, has(order.discarded, range) || range.rest == Rest::discarded ? Rest::discarded
                                                                                           : Rest::asleep);
      }
      if (!is_by_name) mover.set_process_asleep(true);
    });
    mover.set_asleep(plan.kept, true);
    mover.make_blank(
        only(plan.blank, [](const PageAt& page) { return page.record->handle || page.record->store; }));
    for (Pool* pool : mover.pools())
      mover.release_unused(*pool, SIZE_MAX, [&](Heap& heap) { return plan.has_heap(heap); });
    stayed = std::move(plan.stayed);
  });
  if (obstacle) give_up(obstacle + std::string(" at the end of the timeout"));
  residency_.for_each_pool([](Pool& pool) { pool.settle_loans(); });
  return stayed;
}

// That takes most of a first sleep, and other threads can work meanwhile.
void Sleeper::make_host_pages_ahead(const SleepOrder& order, const Backups& backups) {
  PageList pages;
  {
    Mover mover(residency_);
    pages = only(plan_departure(mover, order).kept, is_on_card);
    require_room_on_host(bytes_of(pages), false, backups.pinned, overflow_of(mover));
  }
  std::vector<StorePtr> made;
  for (const PageAt& page : pages) {
    const PoolSetting& setting = page.pool->setting();
    DeviceScope scope(setting.driver, setting.device);
    made.push_back(residency_.host_pages_of(*page.pool).take(page.span.size));
  }
}

void Sleeper::require_room_on_host(size_t bytes, bool is_for_backup, Pool& pinned, size_t overflow) const {
  size_t in_pages = 0, spare = 0, limit = pinned.limit();
  residency_.for_each_pool([&](Pool& pool) {
    const HostPages& pages = residency_.host_pages_of(pool);
    in_pages += pages.in_use(), spare += pages.held() - pages.in_use();
  });
  size_t in_use = pinned.with_ledger([](Ledger& ledger) { return ledger.in_use; }) + in_pages -
                  std::min(in_pages, overflow);
  if (bytes > limit - std::min(limit, in_use))
    throw Error(VRAMPOOL_OUT_OF_MEMORY,
                "out of memory: sleeping needs a backup of " + format_size(bytes) + ", and " +
                    format_size(in_use) + " of pinned memory is in use, of its limit of " +
                    format_size(limit) + ". Discard a region, or raise the limit with VRAMPOOL_PINNED_LIMIT");
  // Locked pages can't be paged out, so the kernel would end some process instead.
  size_t fresh = bytes - std::min(bytes, is_for_backup ? pinned.unused() : spare);
  if (size_t room = fresh ? pinned.setting().driver.room_on_host() : 0; fresh > room)
    throw Error(VRAMPOOL_OUT_OF_MEMORY, "out of memory: sleeping needs " + format_size(fresh) +
                                            " more of host memory, and the host or its container can spare " +
                                            format_size(room) + ". Discard a region, or free host memory");
}

// A stale argument can wake a block, and that must not cost a program the room that its sleep had made.
bool Sleeper::send_back_roused(int device, size_t least, const Backups& backups) try {
  SleepOrder order{.timeout = Seconds(1), .is_for_roused = true};
  size_t bytes = 0;
  {
    Mover mover(residency_);
    for (BlockAt block : mover.blocks_where([&](BlockAt one) { return is_roused(*one.range); })) {
      if (block.pool->setting().device != device || mover.reason_to_stay(block)) continue;
      bytes += block.range->size;
      if (!has(order.regions, *block.range)) order.regions.push_back(block.range->region);
    }
  }
  return bytes > 0 && bytes >= least && (sleep(order, backups), true);
} catch (const Error&) {
  return false;  // whoever is short reports that
}

}  // namespace vrampool::core
